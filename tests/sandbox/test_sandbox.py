from deepagents_rl.config import load_config
from deepagents_rl.envs.setup import open_env_setup
from deepagents_rl.sandbox import protected_files
from deepagents_rl.secrets import Secrets
from tests.tasks.factory import make_task, write_tasks


def test_every_task_file_and_secrets_file_is_protected(tmp_path):
    named = [
        f"tasks.train={tmp_path}/a:train",
        f"tasks.test={tmp_path}/b",
        f"stages=[{{steps=1, train='{tmp_path}/c'}}]",
    ]
    found = protected_files(load_config(None, named), Secrets(files=(tmp_path / "e",)), f"{tmp_path}/d:eval", "hf:a/b")
    assert sorted(found) == [tmp_path / name for name in "abcde"]


def test_an_evaluation_hides_the_task_files_that_it_does_not_play(tmp_path):
    task = make_task(tmp_path, {"train.txt": "fixes", "keys": "secret"}, test_cmd=None)
    config = load_config(None, ["env.name=localize", f"tasks.train={task.repo}/train.txt"])
    spec, secrets = str(write_tasks(tmp_path / "eval.jsonl", [task])), Secrets(files=(tmp_path / "project/keys",))
    with open_env_setup(config, spec, secrets) as setup, setup.env.sandbox.workspace(task) as workspace:
        assert workspace.files() == ["calc.py"]
