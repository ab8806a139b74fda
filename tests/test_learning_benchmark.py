import csv
from pathlib import Path

import pytest

from deepagents_rl.config import load_config
from deepagents_rl.recipes import load_recipe
from deepagents_rl.tasks import load_tasks

ROOT = Path(__file__).parents[1]


@pytest.fixture
def learning(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import learning

    return learning


def played(learning, name):
    with (learning.OUTCOMES / f"{name}.csv").open() as file:
        return {row["instance_id"] for row in csv.DictReader(file)}


def test_the_results_page_shows_what_the_kept_outcomes_give(learning):
    page = (ROOT / "docs/results.md").read_text()
    assert [name for name in learning.COMPARED if learning.table(name) not in page] == []


def test_what_was_tested_was_neither_trained_nor_settled_on(learning):
    tested = played(learning, "lite")
    assert len(tested) >= 239 and tested.isdisjoint(played(learning, "settling"))
    repositories = {name.rpartition("-")[0].replace("__", "/") for name in tested}
    assert "django/django" in repositories and repositories.isdisjoint(learning.REPOSITORIES)
    assert played(learning, "repair") == {task.instance_id for task in load_tasks("ready:test")}


def test_the_default_recipe_has_the_design_that_was_measured(learning):
    for config in (load_config(learning.LOCALIZE), load_recipe("shortlist")):
        assert config.env.name == "localize" and config.env.only_chooses and config.sft.examples == 1000
