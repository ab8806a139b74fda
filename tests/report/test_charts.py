import pytest

from deepagents_rl.report.charts import held_out_charts
from deepagents_rl.runs.run import load_run
from tests.report.runs import evaluated, held_out, write_run


def charts(*folders):
    return held_out_charts([load_run(folder) for folder in folders])


@pytest.mark.parametrize(("n", "digest"), [(32, "digest"), (20, "edited")], ids=["more tasks", "an edited task"])
def test_a_curve_does_not_join_means_over_different_tasks(n, digest, tmp_path):
    first, second, third = held_out(0, 2), held_out(3, 2), held_out(6, 2, n=n)
    tasks = {episode.instance_id: "digest" for episode in third} | {"eval-0": digest}
    events = [evaluated(0, first), evaluated(3, second), evaluated(6, third, tasks=tasks)]
    drawn = charts(write_run(tmp_path, first + second + third, events))
    lines = [[(series.name, series.x) for series in chart.series] for chart in drawn]
    assert lines == [[("eval", [0, 3]), ("eval from step 6", [6])]] * 2


def test_runs_share_a_chart_only_where_they_can_be_compared(tmp_path):
    drawn = charts(
        write_run(tmp_path / "agent", held_out(0, 2)),
        write_run(tmp_path / "localize", held_out(0, 9, env="localize"), env={"name": "localize"}),
        write_run(tmp_path / "shaped", held_out(0, 2, reward_parts={"clamp": 0.0}), reward={"preset": "shaped"}),
    )
    runs = [(chart.title.split()[-1], [series.run for series in chart.series]) for chart in drawn]
    assert runs == [("resolved", [0, 2]), ("resolved", [1]), ("reward", [0]), ("reward", [1]), ("reward", [2])]
