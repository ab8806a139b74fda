import random

import pytest

from deepagents_rl.records import Turn
from deepagents_rl.runs.summary import evaluation
from deepagents_rl.tracking import langfuse_sink
from tests.standins.langfuse_server import LangfuseStandIn
from tests.standins.loopback import Reply
from tests.tracking.tracked_run import PLANTED, STARTED_AT, episode, next_problems, started, step_done, trackers_for


@pytest.fixture
def langfuse():
    with LangfuseStandIn() as server:
        yield server


def evaluate(trackers, episodes, step=0):
    trackers.emit(evaluation(step, "eval", episodes).replace(revision=f"grpo-step-{step}"), episodes)
    return trackers.flush()


def traced(langfuse, folder, episodes):
    """The summary's observation, and each episode's observations, as they stand right after a flush."""
    with trackers_for(langfuse.env, folder) as trackers:
        trackers.emit(started())
        summary_id = evaluate(trackers, episodes)
        [summary] = langfuse.traces[summary_id]
        assert trackers.problems() == []
        return summary, [langfuse.traces[link["trace_id"]] for link in summary.field("input")["episodes"]]


def test_an_episode_is_one_trace_with_its_real_timings(langfuse, tmp_path):
    _, [[root, *children]] = traced(langfuse, tmp_path, [episode()])
    shape = [(o.kind, o.name, round(o.start - STARTED_AT, 3), round(o.end - STARTED_AT, 3)) for o in (root, *children)]
    assert shape == [
        ("agent", "bug-1", 0, 7.5),
        ("generation", "turn 1", 0, 2),
        ("tool", "ls", 2, 2.5),
        ("tool", "grep", 2.5, 3),
        ("generation", "turn 2", 3, 3.5),
        ("evaluator", "grader", 3.5, 7.5),
    ]
    assert {child.parent_id for child in children} == {root.id}
    first, ls, _, second, grader = children
    assert (first.field("usage_details"), first.field("model.name")) == ({"input": 100, "output": 12}, "some/model")
    assert (ls.field("input"), ls.field("output")) == ({"path": "/"}, "a.py")
    assert [message["content"] for message in second.field("input")] == ["a.py", "I will look."]
    assert grader.field("output")["status"] == "unresolved"
    assert langfuse.scores_of(root.trace_id) == {"reward_total": 0.25, "pass_frac": 0, "resolved": 0, "n_tool_calls": 2}


def test_a_fault_is_an_error_with_no_scores(langfuse, tmp_path):
    _, [[root, *_]] = traced(langfuse, tmp_path, [episode(reward=None)])
    assert (root.field("level"), root.field("status_message")) == ("ERROR", "the tunnel is down")
    assert langfuse.scores_of(root.trace_id) == {}


def test_a_forced_turn_is_no_generation(langfuse, tmp_path):
    forced = episode().replace(turns=(episode().turns[0].replace(forced=True), Turn(text="Done.")))
    _, [observations] = traced(langfuse, tmp_path, [forced])
    [generation] = [observation for observation in observations if observation.kind == "generation"]
    assert len(generation.field("input")) == 3


def test_the_summary_links_every_episode_and_the_revision(langfuse, tmp_path):
    summary, traces = traced(langfuse, tmp_path, [episode(f"bug-{n}") for n in range(60)])
    assert [root.name for root, *_ in traces] == [f"bug-{n}" for n in range(60)]
    assert summary.field("metadata.revision") == "grpo-step-0"
    assert langfuse.scores_of(summary.trace_id)["mean_reward_total"] == 0.25


def test_attributes_are_those_that_langfuses_own_object_sends(langfuse, tmp_path):
    from langfuse import Langfuse, propagate_attributes
    from opentelemetry.sdk.trace import TracerProvider

    _, [[root, ours, *_]] = traced(langfuse, tmp_path, [episode()])
    client = Langfuse(
        public_key=langfuse.public_key,
        secret_key=langfuse.secret_key,
        base_url=langfuse.url,
        tracer_provider=TracerProvider(shutdown_on_exit=False),
    )
    with propagate_attributes(session_id="run0001", trace_name="eval episode", tags=["eval", "night"]):
        parent = client.start_observation(name="bug-1", as_type="agent", metadata={"env": "agent", "step": 0})
        child = parent.start_observation(
            name="turn 1",
            as_type="generation",
            input=[{"role": "user", "content": "Fix it. I will look."}],
            output="I will look.",
            metadata={"cut_off": False},
            model="some/model",
            usage_details={"input": 100, "output": 12},
        )
        child.end()
        parent.end()
    client.shutdown()
    for observation, theirs in ((root, parent), (ours, child)):
        expected = langfuse.observations[theirs.id].attributes
        expected.pop("langfuse.release", None)  # taken from a CI's variables
        assert {key: observation.attributes.get(key) for key in expected} == expected


def test_ids_do_not_collide_between_seeded_runs_or_on_resume(langfuse, tmp_path):
    for _ in range(2):
        random.seed(0)
        traced(langfuse, tmp_path, [episode(), episode()])
    assert (len(langfuse.traces), len(langfuse.observations), len(langfuse.scores)) == (6, 26, 22)


@pytest.mark.parametrize(("allowed", "steps"), [(0, []), (3, [1, 3, 5]), (1000, sorted([*range(1, 7)] * 4))])
def test_training_is_sampled_evenly_across_a_resume(langfuse, tmp_path, allowed, steps):
    episodes = [episode(f"bug-{n}") for n in range(4)]
    for part in ((1, 2, 3), (4, 5, 6)):
        with trackers_for(langfuse.env, tmp_path, f"langfuse.train_traces={allowed}") as trackers:
            trackers.emit(started(part[0] - 1, total_steps=6))
            for step in part:
                trackers.emit(step_done(step, episodes), episodes)
    assert sorted(root.field("metadata.step") for root, *_ in langfuse.traces.values()) == steps


def test_secrets_undecodable_bytes_and_huge_texts_do_not_go_out(langfuse, tmp_path):
    secrets = " ".join([*PLANTED.values(), langfuse.public_key, langfuse.secret_key])
    straddling_the_cut = "x" * 9990 + PLANTED["HF_TOKEN"] + "y" * 1_000_000
    traced(langfuse, tmp_path, [episode(text=f"\udcff {secrets}"), episode(text=straddling_the_cut)])
    assert b"<HF_TOKEN> <SWE_GRADER_TOKEN>" in langfuse.received
    for part in (b"hf_plant", b"grader-token", b"-lf-stand-in"):
        assert part not in langfuse.received
    assert len(langfuse.received) < 500_000


@pytest.mark.parametrize("how", [500, "lost"])
@pytest.mark.parametrize("route", ["traces", "scores"])
def test_an_outage_is_reported_and_nothing_is_lost_or_doubled(langfuse, tmp_path, monkeypatch, route, how):
    monkeypatch.setattr(langfuse_sink, "_REQUEST_S", 0.7 if how == "lost" else 10)
    langfuse.fail(route, how)
    with trackers_for(langfuse.env, tmp_path) as trackers:
        summary_id = evaluate(trackers, [episode()])
        assert "Langfuse is not taking data" in next_problems(trackers)[0]
        langfuse.failures.clear()
        assert "Langfuse is back" in next_problems(trackers)[0]
    assert summary_id in langfuse.traces
    assert (len(langfuse.observations), len(langfuse.scores)) == (7, 7)


def test_an_older_server_gets_each_score_once_though_it_fails_halfway(langfuse, tmp_path):
    langfuse.takes_lists = False
    langfuse.fail("scores", 503, times=1, skip=3)
    with trackers_for(langfuse.env, tmp_path) as trackers:
        summary_id = evaluate(trackers, [episode()])
    assert len(langfuse.scores) == 7 and "n_resolved" in langfuse.scores_of(summary_id)
    assert sum("scores" in request.path for request in langfuse.requests) == 7 + 3


@pytest.mark.parametrize("takes_lists", [False, True])
def test_a_refused_score_is_reported(langfuse, tmp_path, takes_lists):
    langfuse.takes_lists = takes_lists
    langfuse.fail("scores", Reply({"rejected": 1}, 207) if takes_lists else 400, times=2)
    with trackers_for(langfuse.env, tmp_path) as trackers:
        evaluate(trackers, [episode()])
        assert trackers.problems() == ["Langfuse did not take some data (1 scores were refused)."]
    assert takes_lists or len(langfuse.scores) == 6


def test_the_scores_are_what_langfuses_own_client_sends(langfuse, tmp_path):
    from langfuse.api import LangfuseAPI
    from langfuse.api.scores import CreateScoreRequest

    traced(langfuse, tmp_path, [episode()])
    ours = langfuse.requests[-1]
    client = LangfuseAPI(base_url=langfuse.url, username=langfuse.public_key, password=langfuse.secret_key)
    client.scores.create(request=[CreateScoreRequest.model_validate(score) for score in ours.json()])
    assert (langfuse.requests[-1].path, langfuse.requests[-1].json()) == (ours.path, ours.json())


def test_a_refused_upload_does_not_block_later_ones(langfuse, tmp_path):
    langfuse.fail("traces", 413, times=1)
    with trackers_for(langfuse.env, tmp_path) as trackers:
        evaluate(trackers, [episode()])
        assert evaluate(trackers, [episode()], step=1) in langfuse.traces
        assert trackers.problems() == ["Langfuse did not take some data (HTTP 413)."]


def test_long_episodes_keep_within_the_limits_on_size_and_rate(langfuse, tmp_path):
    long = episode(text="é" * 19_000)
    _, traces = traced(langfuse, tmp_path, [long.replace(turns=long.turns * 20), *[long] * 5])
    assert [len(observations) for observations in traces] == [82, *[6] * 5]
    assert sum("scores" in request.path for request in langfuse.requests) == 1


def test_a_spent_quota_is_named(langfuse, tmp_path):
    langfuse.suspended = True
    with trackers_for(langfuse.env, tmp_path) as trackers:
        evaluate(trackers, [episode()])
        assert "free units are used up" in trackers.problems()[0]


def test_wrong_keys_are_reported(langfuse, tmp_path):
    with trackers_for(langfuse.env | {"LANGFUSE_SECRET_KEY": "sk-lf-wrong"}, tmp_path) as trackers:
        evaluate(trackers, [episode()])
        assert "keys were refused" in trackers.problems()[0]


def test_a_service_that_hangs_holds_up_neither_a_checkpoint_nor_the_exit(langfuse, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(langfuse_sink, "_FLUSH_S", 0.1)
    monkeypatch.setattr(langfuse_sink, "_REQUEST_S", 3600)
    langfuse.fail("", "hang")
    with trackers_for(langfuse.env, tmp_path) as trackers:
        evaluate(trackers, [episode()])
        assert "still sending" in trackers.problems()[0]
    assert "did not get the end of this run" in caplog.text
