"""The home grader: python grader/server.py --tasks FILE. See docs/grader.md."""

import sys

if __name__ == "__main__":
    try:
        from deepagents_rl.cli.main import run
        from deepagents_rl.grading.service.command import main
    except ModuleNotFoundError as error:
        sys.exit(
            f'error: {error.name} is not installed. In your checkout of deepagents-rl, run: pip install ".[grader]"'
        )
    run(main)
