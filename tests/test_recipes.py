import re
from pathlib import Path

import pytest

from deepagents_rl import recipes
from deepagents_rl.cli.options import read_settings
from deepagents_rl.config import load_config, with_values
from deepagents_rl.errors import InputError
from deepagents_rl.publishing.estimate import T4_BYTES
from deepagents_rl.recipes import load_recipe, recipe_names
from scripts.recipe_hours import estimate_of, table

DOCS = Path(__file__).parents[1] / "docs"
LITE_TEST = "hf:SWE-bench/SWE-bench_Lite:test"
# Each is known to share no repository with Lite's `test`. SWE-bench's `test` and Verified overlap it.
APART_FROM_LITE_TEST = {
    "sample:train",
    "ready:train",
    "ready:train,mined.jsonl:train",
    "hf:SWE-Gym/SWE-Gym:train",
    "hf:SWE-bench/SWE-bench_Lite:dev",
    "hf:SWE-bench/SWE-bench:dev",
}
every_recipe = pytest.mark.parametrize("name", recipe_names())


def stages(config):
    """The environment and tasks of each stage, the last included."""
    early = [(stage.env or config.env.name, stage.train or config.tasks.train) for stage in config.stages]
    return [*early, (config.env.name, config.tasks.train)]


def test_each_comes_for_two_sizes_of_model():
    models = {name: load_recipe(name).model.id for name in recipe_names()}
    on_qwen = ("smoke", "shortlist", "localize", "planted", "swebench", "staged")
    assert models == {
        **dict.fromkeys(on_qwen, "Qwen/Qwen2.5-Coder-1.5B-Instruct"),
        **{f"{name}-4b": "Qwen/Qwen3-4B-Instruct-2507" for name in on_qwen},
        "repair": "ricdomolm/mini-coder-1.7b",
        "repair-4b": "ricdomolm/mini-coder-4b",
    }
    for name in (*on_qwen, "repair"):
        as_a_file = load_config(Path(recipes.__file__).with_name(f"{name}.toml"))
        assert with_values(as_a_file, {"run.name": name}) == load_recipe(name)


@every_recipe
def test_it_fits_a_t4_and_one_kernel(name):
    estimate = estimate_of(name)
    assert 1.15 * estimate.plan.train_bytes <= T4_BYTES  # it has been 15% low on a CPU; a cache can be halved
    assert estimate.total() <= 11 * 3600


@every_recipe
def test_nothing_is_learnt_from_lites_test(name):
    config = load_recipe(name)
    assert {spec for _, spec in stages(config)} <= APART_FROM_LITE_TEST - {config.tasks.eval, config.tasks.test}
    assert config.sft.episodes is None, "the warm start is scripted from the stages' own tasks"
    assert all(stage.score is None for stage in config.stages), "no held-out score steers the run"


@pytest.mark.parametrize("name", ["staged", "staged-4b"])
def test_the_staged_recipe_ends_on_real_issues_with_steps_to_spare(name):
    config = load_recipe(name)
    assert config.sft.examples and config.tasks.eval == LITE_TEST
    assert stages(config) == [
        ("localize", "hf:SWE-bench/SWE-bench:dev"),
        ("agent", "ready:train"),
        ("agent", "hf:SWE-bench/SWE-bench_Lite:dev"),
    ]
    assert config.train.steps - 1 - sum(stage.steps for stage in config.stages) >= 10


def test_the_manual_has_these_estimates_and_a_grader_for_every_recipe():
    page = (DOCS / "recipes.md").read_text()
    assert table() in page
    served = re.findall(r"--tasks (\S+)", page)
    for config in map(load_recipe, recipe_names()):
        at_home = [spec for env, spec in stages(config) if env != "localize" and spec.startswith("hf:")]
        if config.grader.send == "all" and config.env.name != "localize":
            at_home = config.task_specs()
        assert all(spec in served or spec.rpartition(":")[0] in served for spec in at_home)


def test_variables_and_overrides_win_over_a_recipe():
    config = load_recipe("staged-4b", ["train.steps=7", "tasks.test=", "run.name=mine"], {"TRAIN_MODEL_ID": "a/b"})
    assert (config.train.steps, config.tasks.test, config.run.name, config.model.id) == (7, None, "mine", "a/b")
    assert len(config.stages) == 2 and "group_size" not in config.train.model_fields_set


def test_a_name_is_a_file_first_then_a_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("smoke").mkdir()
    assert read_settings(Path("smoke"))[0].run.mode == "smoke"
    Path("localize").write_text("run.name = 'mine'")
    assert read_settings(Path("localize"))[0].run.name == "mine"
    with pytest.raises(InputError, match=r"neither a file nor a recipe.*staged-4b"):
        read_settings(Path("stagd"))
    assert read_settings(Path("planted"))[0].tasks.train == "ready:train"
