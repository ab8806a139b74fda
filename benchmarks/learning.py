"""The experiments of docs/results.md. Each command resumes, and leaves a table of the tasks resolved in `outcomes/`."""

import argparse
import csv
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from repair_tasks import write_repair_tasks

from deepagents_rl.authoring.projects import write_tasks
from deepagents_rl.records import Task
from deepagents_rl.runs.reading import read_episodes
from deepagents_rl.runs.scores.stats import compare
from deepagents_rl.tasks import load_tasks
from deepagents_rl.tasks.patches.parsing import parse_patch

HERE = Path(__file__).resolve().parent
OUTCOMES = HERE / "outcomes"
LOCALIZE, REPAIR = (HERE / "experiments" / f"{name}.toml" for name in ("localize", "repair"))
REPOSITORIES = (
    *("pylint-dev/astroid", "celery/celery", "conan-io/conan", "iterative/dvc", "openstack/horizon", "ipython/ipython"),
    *("mesonbuild/meson", "python/mypy", "networkx/networkx", "pypa/pip", "scrapy/scrapy", "sqlalchemy/sqlalchemy"),
    "tornadoweb/tornado",
)
FIXES_OF_EACH, SHORTEST_MESSAGE = 250, 60
SCALINGS = ("none", "group")
SEARCHES = {name: ("--baseline", name) for name in ("bm25", "clues")}
COMPARED = {
    "settling": ("bm25", "warm start"),
    "lite": ("bm25", "clues", "warm start"),
    "repair": ("blind", "blind, 3 test runs"),
}
"""For each table, the rows that the others are set against."""


def tasks(options: argparse.Namespace) -> None:
    """Write the task files."""
    fixes = []
    for repository in REPOSITORIES:
        mined = options.work / f"mined-{repository.partition('/')[2]}.jsonl"
        if not mined.exists():
            darl(options, "tasks", "mine", repository, "--no-tests", "--count", FIXES_OF_EACH, "--out", mined)
        fixes += [task.replace(split="train") for task in load_tasks(str(mined)) if changes_one_file(task)]
    write_tasks(options.work / "fixes.jsonl", [t for t in fixes if len(t.problem_statement) >= SHORTEST_MESSAGE])

    lite = load_tasks(options.lite)
    write_tasks(options.work / "lite.jsonl", lite)
    tested = {task.instance_id for task in lite}
    others = [task for task in load_tasks(options.verified) if task.instance_id not in tested]
    write_tasks(options.work / "issues.jsonl", list(filter(changes_one_file, others)))

    write_repair_tasks(options.work, REPAIR)


def changes_one_file(task: Task) -> bool:
    return len(parse_patch(task.patch)) == 1


def settle(options: argparse.Namespace) -> None:
    """One warm start, GRPO from it with each scaling, and all of them on the issues that are not Lite's."""
    darl(options, "sft", LOCALIZE, "--out", "warm", "--resume")
    players = {**SEARCHES, "warm start": ("--adapter", "warm")}
    for scaling in SCALINGS:
        if not (run := options.work / f"grpo-{scaling}").exists():
            shutil.copytree(options.work / "warm", run)
        darl(options, "train", LOCALIZE, "--out", run.name, "--resume", "--set", f"train.scale_rewards={scaling}")
        players[f"GRPO, {scaling}"] = ("--adapter", run.name)
    evaluate(options, "settling", LOCALIZE, "issues.jsonl", players)


def test(options: argparse.Namespace) -> None:
    """The chosen run on Lite's `test`."""
    trained = {"warm start": ("--adapter", "warm"), "GRPO": ("--adapter", f"grpo-{options.scaling}")}
    evaluate(options, "lite", LOCALIZE, "lite.jsonl", {**SEARCHES, "base": (), **trained})


def repair(options: argparse.Namespace) -> None:
    """A warm start on planted bugs, tested on the projects that it has not seen."""
    darl(options, "sft", REPAIR, "--out", "repair", "--resume")
    blind = ("--baseline", "blind")
    three_runs = ("--set", "env.name=agent", "--set", "env.max_turns=3", "--set", "tasks.test=named.jsonl")
    players = {"blind": blind, "blind, 3 test runs": (*blind, *three_runs), "warm start": ("--adapter", "repair")}
    evaluate(options, "repair", REPAIR, "errors.jsonl:test", players)


def evaluate(
    options: argparse.Namespace, name: str, config: Path, spec: str, players: Mapping[str, Sequence[str]]
) -> None:
    rows: dict[str, list[int]] = {}
    for player, flags in players.items():
        folder = Path("evals", name, player.replace(",", "").replace(" ", "-"))
        darl(options, "eval", config, "--test", "--set", f"tasks.test={spec}", "--out", folder, *flags)
        for episode in read_episodes(options.work / folder / "episodes.jsonl"):
            if episode.reward is None:
                sys.exit(f"{episode.instance_id} ended in a fault ({episode.error}). Run the command again.")
            rows.setdefault(episode.instance_id, []).append(int(episode.resolved))
    with (OUTCOMES / f"{name}.csv").open("w") as file:
        lines = [("instance_id", *players), *((task, *row) for task, row in sorted(rows.items()))]
        csv.writer(file, lineterminator="\n").writerows(lines)
    print(table(name))


class Outcome(NamedTuple):
    instance_id: str
    resolved: bool

    @property
    def reward(self) -> float:
        return float(self.resolved)


def table(name: str) -> str:
    """In Markdown, from the kept outcomes."""
    with (OUTCOMES / f"{name}.csv").open() as file:
        (_, *players), *rows = csv.reader(file)
    played = {player: [Outcome(row[0], row[n] == "1") for row in rows] for n, player in enumerate(players, 1)}

    def cells(player: str) -> Iterator[str]:
        resolved = sum(outcome.resolved for outcome in played[player])
        yield from (player, f"{resolved} ({resolved / len(rows):.1%})")
        for other in COMPARED[name]:
            c = compare(played[other], played[player]) if players.index(other) < players.index(player) else None
            yield f"{c.difference * 100:+.1f} ({c.ci_low * 100:+.1f} to {c.ci_high * 100:+.1f})" if c else ""

    heading = ["", f"of {len(rows)} tasks", *(f"points over {other}" for other in COMPARED[name])]
    lines = [heading, ["---"] * len(heading), *map(cells, players)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(options: argparse.Namespace) -> None:
    """Print the tables again. It loads no model."""
    print(*map(table, COMPARED), sep="\n\n")


def darl(options: argparse.Namespace, *arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "deepagents_rl", *map(str, arguments)], cwd=options.work, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=lambda text: Path(text).resolve(), default="runs/learning")
    group, commands = parser.add_subparsers(required=True), {}
    for command in (tasks, settle, test, repair, tables):
        commands[command] = group.add_parser(command.__name__, help=command.__doc__)
        commands[command].set_defaults(command=command)
    commands[tasks].add_argument("--lite", default="hf:SWE-bench/SWE-bench_Lite:test")
    commands[tasks].add_argument("--verified", default="hf:SWE-bench/SWE-bench_Verified:test")
    commands[test].add_argument("scaling", choices=SCALINGS)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    options.command(options)


if __name__ == "__main__":
    main()
