import json

from tests.tasks.factory import make_task, write_tasks

CONTRACT = {"instance_id", "status", "resolved", "pass_frac", "reward_total", "resolution", "error", "cached"}
WITHOUT_EXTRAS = (
    "import sys\nsys.modules.update(dict.fromkeys(['swebench', 'docker', 'datasets', 'fastapi', 'torch']))\n"
)


def test_predictions_become_verdicts_in_order_with_no_extra_installed(darl, tmp_path):
    task = make_task(tmp_path)
    rows = [{"instance_id": task.instance_id, "model_patch": patch} for patch in (None, task.patch, "junk", task.patch)]
    (tmp_path / "predictions.json").write_text(json.dumps(rows))
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_EXTRAS)
    tasks = write_tasks(tmp_path / "tasks.jsonl", [task])

    result = darl(
        "grade",
        "--tasks",
        tasks,
        "--predictions",
        tmp_path / "predictions.json",
        "--json",
        env={"PYTHONPATH": str(tmp_path)},
    )

    assert result.returncode == 0, result.stderr
    verdicts = [json.loads(line) for line in result.stdout.splitlines()]
    assert all(verdict.keys() >= CONTRACT for verdict in verdicts)
    assert [(v["status"], v["reward_total"], v["cached"]) for v in verdicts] == [
        *(("unresolved", 0, False), ("resolved", 1, False), ("bad_patch", 0, False), ("resolved", 1, True))
    ]


def test_a_fault_is_printed_and_exits_1(darl, tmp_path):
    tasks = write_tasks(tmp_path / "tasks.jsonl", [make_task(tmp_path, test_cmd="no-such-runner")])
    result = darl("grade", "--tasks", tasks, "--predictions", "gold")
    assert result.returncode == 1 and result.stdout.startswith("fault") and "no-such-runner" in result.stdout


def test_a_row_that_cannot_be_graded_exits_2_and_names_a_dataset_that_can(darl, tmp_path):
    tasks = write_tasks(tmp_path / "tasks.jsonl", [make_task(tmp_path, test_cmd=None)])
    result = darl("grade", "--tasks", tasks, "--predictions", "gold", "--json")
    assert (result.returncode, result.stdout) == (2, "") and "SWE-smith" in result.stderr
