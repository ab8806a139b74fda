import pytest

from deepagents_rl.report.answer import rank
from deepagents_rl.runs.run import load_run
from tests.report.runs import episode, held_out, write_run

OUTAGE = [episode(f"eval-{i}", None, step=9, split="eval") for i in range(20)]
CASES = [
    (held_out(5, 3), held_out(5, 15), "b is better than a, by 60.0 points", "b resolves 75.0% and a 15.0%"),
    (held_out(5, 15), held_out(5, 3), "a is better than b, by 60.0 points", "p < 0.001"),
    (held_out(5, 3), held_out(5, 15) + OUTAGE, "b is better than a", "Of 20 eval tasks"),
    (held_out(5, 3), held_out(5, 5), "No clear difference between b and a on 20 eval tasks", "easily missed"),
    (held_out(5, 0), [e.replace(reward=0.3) for e in held_out(5, 0)], "b earns more reward than a, but", "0.0%"),
    (
        held_out(5, 3) + held_out(5, 15, split="test"),
        held_out(5, 15) + held_out(5, 3, split="test"),
        "Mixed result",
        "Of 20 test tasks",
    ),
    (held_out(5, 3), held_out(5, 15, env="localize"), "b and a cannot be compared", "localize"),
    (held_out(5, 3), held_out(5, 15, split="test"), "b and a cannot be compared", "task"),
    (held_out(5, 3), [], "b and a cannot be compared", "b has no held-out score yet"),
]


@pytest.mark.parametrize(("a", "b", "headline", "note"), CASES)
def test_an_overlay_says_which_run_is_better_or_why_it_cannot(a, b, headline, note, tmp_path):
    ranking = rank("a", load_run(write_run(tmp_path / "a", a)), "b", load_run(write_run(tmp_path / "b", b)))
    assert ranking.headline.startswith(headline) and note in ranking.note
    assert bool(ranking.contrasts) == ("cannot be compared" not in headline)
