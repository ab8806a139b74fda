"""What a workspace costs for each episode, beside a plain `git clone` of the same files.

    python benchmarks/workspace.py [--sdist django==5.1.4] [--episodes 20] [--tier auto] [--json]

An episode opens a workspace, edits one file, takes the diff and closes. Tasks take turns, and differ in their
planted bug, as in training.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.records import Task
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks import source_tree
from deepagents_rl.tasks.git import git
from deepagents_rl.tasks.patches.writing import make_patch

EDIT = b"# edited\n"


def seconds(action: Callable[[int], object], times: int) -> dict[str, float]:
    taken = []
    for number in range(times):
        started = time.perf_counter()
        action(number)
        taken.append(time.perf_counter() - started)
    return {"median": statistics.median(taken), "min": min(taken), "max": max(taken)}


def measure(sdist: str, episodes: int, sandbox: Sandbox, folder: Path) -> dict[str, dict[str, float]]:
    plain = Task(instance_id="benchmark", sdist=sdist)
    source = source_tree(plain)
    target = str(min(source.rglob("*.py")).relative_to(source))
    tasks = [plain.replace(setup_patch=make_patch("planted.py", None, f"bug = {n}\n")) for n in range(episodes)]

    def episode(number: int, command: str = "") -> None:
        with sandbox.workspace(tasks[number]) as workspace:
            workspace.write(target, EDIT)
            if command:
                workspace.run(command)
            assert target in workspace.diff()

    def clone(number: int) -> None:
        git("clone", "-q", "origin", "clone", cwd=folder)
        (folder / "clone" / target).write_bytes(EDIT)
        git("add", "-A", cwd=folder / "clone")
        assert target.encode() in git("diff", "--cached", "--binary", cwd=folder / "clone").stdout
        shutil.rmtree(folder / "clone")

    origin = shutil.copytree(source, folder / "origin", symlinks=True)
    for step in (["init", "-q"], ["add", "-Af"], ["commit", "-qm", "start"], ["gc", "-q"]):
        git("-c", "user.name=darl", "-c", "user.email=darl@localhost", "-c", "gc.auto=0", *step, cwd=origin)
    episode(0, "true")  # fills a slot, which happens once
    results = {
        "episode": seconds(episode, episodes),
        "episode_with_a_command": seconds(lambda number: episode(number, "true"), episodes),
        "git_clone": seconds(clone, min(episodes, 5)),
    }
    with sandbox.workspace(plain) as workspace:
        workspace.run("true")
        results["one_more_command"] = seconds(lambda number: workspace.run("true"), episodes)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sdist", default="django==5.1.4")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--tier", default="auto", choices=["auto", "bubblewrap", "jail", "seatbelt"])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    sandbox = Sandbox(SandboxConfig(tier=options.tier))
    with tempfile.TemporaryDirectory() as folder:
        results = measure(options.sdist, options.episodes, sandbox, Path(folder))
    if options.json:
        print(json.dumps({"sdist": options.sdist, "tier": sandbox.tier, "seconds": results}))
        return
    print(f"{options.sdist}. {sandbox.explanation}")
    for name, taken in results.items():
        print(f"{name.replace('_', ' '):24}{taken['median']:7.3f} s  ({taken['min']:.3f} to {taken['max']:.3f})")


if __name__ == "__main__":
    main()
