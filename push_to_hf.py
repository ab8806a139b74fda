"""Upload this checkout to HF_REPO_ID, and leave kaggle/ ready for `kaggle kernels push -p kaggle`."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    checkout = Path(__file__).resolve().parent
    sys.path.insert(0, str(checkout / "src"))  # this checkout's code, even if another copy is installed
    if not Path("secrets.json").exists() and (checkout / "secrets.json").exists():
        os.environ.setdefault("DARL_SECRETS", str(checkout / "secrets.json"))
    try:
        from deepagents_rl.cli.commands.kaggle import publish_app
        from deepagents_rl.cli.main import run
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error.name} is not installed. In {checkout}, run: pip install .")
    run(publish_app(checkout / "kaggle"))
