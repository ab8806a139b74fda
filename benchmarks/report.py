"""Time writing and opening the report of a large made-up run. Needs the dev extra and Chromium.

python benchmarks/report.py --episodes 20000

Each episode has six turns whose observations are passages of the standard library, so that they compress like code.
"""

import argparse
import random
import resource
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from deepagents_rl.records import Episode, Message
from deepagents_rl.report.page import write_page
from tests.report import runs
from tests.report.browser import load, open_browser

GROUPS = 8


def with_long_text() -> Callable[[Episode], Episode]:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code, rng = "".join(path.read_text("utf-8", "replace") for path in modules), random.Random(0)

    def passage(seed: str, length: int) -> str:
        start = random.Random(seed).randrange(len(code) - length)
        return code[start : start + length]

    def dress(episode: Episode) -> Episode:
        task = episode.instance_id
        # The tries at a task read overlapping files, and each writes its own words.
        turns = [
            runs.turn(runs.READ, passage(f"{task} {rng.randrange(12)}", 1500), output_tokens=60).replace(
                text=passage(str(rng.random()), 240)
            )
            for _ in range(6)
        ]
        return episode.replace(turns=tuple(turns), prompt=(Message(role="user", content=passage(task, 4000)),))

    return dress


def make_run(folder: Path, episodes: int) -> None:
    runs.learning_run(folder, steps=max(4, episodes // (8 * GROUPS)), groups=GROUPS, dress=with_long_text())


@contextmanager
def timed(what: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"{what}: {time.perf_counter() - started:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=20_000)
    episodes = parser.parse_args().episodes
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with ProcessPoolExecutor(1) as pool:  # so that making the run is no part of the peak memory below
            pool.submit(make_run, folder, episodes).result()
        print(f"episodes.jsonl: {(folder / 'episodes.jsonl').stat().st_size / 1e6:.0f} MB")
        with timed("write"):
            path = write_page([folder])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"report.html: {path.stat().st_size / 1e6:.1f} MB; peak memory: {peak / 1e6:.0f} MB")
        with open_browser() as browser:
            page = browser.new_page()
            with timed("open, with every chart drawn"):
                load(page, path.as_uri())
            print(f"listed: {page.inner_text('#count')}")
            with timed("filter"):
                page.select_option("[name=split]", "train")
            with timed("show an episode"):
                page.locator("#rows button").first.click()
                page.wait_for_selector(".why")


if __name__ == "__main__":
    main()
