import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepagents_rl.agent.budget import estimate_prompt
from deepagents_rl.envs.pivot.fitting import fit
from deepagents_rl.envs.pivot.loading import pivot_of
from deepagents_rl.envs.pivot.matching import match_answer
from deepagents_rl.envs.pivot.rows import read_pivot
from deepagents_rl.errors import InputError
from deepagents_rl.records import Task, ToolCall
from deepagents_rl.tasks import check_disjoint, hub
from tests.envs.answering import outcome_of, prompt_of
from tests.envs.playing import call, environment, play_turns
from tests.standins.hub_datasets import HubDatasets
from tests.tasks.factory import write_tasks

COMMAND = "cd /repo && pytest tests/test_a.py -x"


def tool(name, description="Does it. At length.", **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "name": name, "description": description, "parameters": parameters, "strict": None}


TOOLS = [
    tool("bash", command={"type": "string"}, timeout={"type": "integer", "default": 60}),
    tool("view", path={"type": "string"}),
]


def action(name="bash", **arguments):
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}


def row(trajectory=1, turns=1, output="a.py", issue="Fix a.", tools=TOOLS, **changes):
    items = [
        {"type": "message", "role": "system", "content": "You fix bugs."},
        {"role": "user", "content": [{"type": "input_text", "text": issue}]},
    ]
    for turn in range(turns):
        items += [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "private"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
            action(command=f"ls {trajectory}/{turn}") | {"call_id": f"c{turn}"},
            {"type": "function_call_output", "call_id": f"c{turn}", "output": f"{output} #{turn}"},
        ]
    return {
        "trajectory_id": trajectory,
        "metadata": {"instance_id": f"problem-{trajectory // 2}"},
        "responses_create_params": {"input": items, "tools": tools},
        "expected_action": action(command=COMMAND, security_risk="LOW"),
    } | changes


@pytest.fixture
def env():
    return environment("env.name=pivot")


@pytest.fixture
def load(env, tmp_path):
    return lambda *rows: env.load_tasks(str(write_tasks(tmp_path / "rows.jsonl", rows)))


def test_the_reference_beats_a_near_miss_which_beats_junk_and_nothing(env, load):
    (task,) = load(row())
    answers = [
        call("bash", command="pytest tests/test_a.py"),
        call("bash", command="ls"),
        call("view", path=COMMAND),
        "junk",
    ]
    episodes = play_turns(env, task, env.demonstrate(task).turns, *([answer] for answer in answers), [])
    reference, near, right_tool, wrong_tool, junk, nothing = (episode.reward for episode in episodes)
    assert reference == 1 > 0.5 > near > right_tool == 0.1 > wrong_tool == junk == nothing == 0
    assert [episode.resolved for episode in episodes] == [True] + [False] * 5
    assert env.summarize(episodes)["tool_accuracy"] == 0.5


def test_nothing_is_executed(env, load, tmp_path):
    command = f"touch {tmp_path}/ran"
    (task,) = load(row(expected_action=action(command=command)))
    (episode,) = play_turns(env, task, [call("bash", command=command), "a second turn"])
    assert (episode.reward, len(episode.turns), episode.n_tool_calls) == (1, 1, 0)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("answer", "exact"),
    [
        (call("bash", command=COMMAND.replace(" ", "  "), timeout=60, security_risk="HIGH"), True),
        (f'I will test.\n```json\n{{"name": "bash", "arguments": {{"command": "{COMMAND}"}}}}\n```', True),
        (call("bash", command=COMMAND, timeout=5), False),
        (call("bash", command=COMMAND.upper()), False),
        (call("bash", command=COMMAND.replace(" -x", " - x")), False),
        (call("bash", command="ls") + call("bash", command=COMMAND), False),
    ],
)
def test_what_counts_as_the_same_action(answer, exact):
    assert match_answer(read_pivot(row(), "here"), answer).exact is exact


def test_a_cut_off_call_is_no_action(env, load):
    assert outcome_of(env, load(row())[0], call("bash", command=COMMAND)[:-20], cut_off=True).failure == "length_cutoff"


def test_the_expected_action_may_be_a_message(env, load):
    (task,) = load(row(expected_action={"type": "message", "content": "The fix is in."}))
    said, called = play_turns(env, task, env.demonstrate(task).turns, [call("bash", command="ls")])
    assert (said.reward, called.reward) == (1, 0)


def test_a_batch_is_matched_in_any_order_and_each_call_counts_once(env, load):
    calls = [action(command="ls a"), action(command="ls b"), action("view", path="c")]
    (task,) = load(row(expected_action={"type": "function_call_batch", "calls": calls}))
    a, b, c = call("bash", command="ls a"), call("bash", command="ls b"), call("view", path="c")
    episodes = play_turns(env, task, env.demonstrate(task).turns, [c + b + a], [b], [c + c + c + a + b], ["junk"])
    assert [episode.reward for episode in episodes] == pytest.approx([1, 1, 0.5 / 3, 0.5 / 3, 0])
    with pytest.raises(InputError, match="function_call_batch with a list of calls"):
        load(row(expected_action={"type": "function_call_batch", "calls": []}))


@pytest.mark.parametrize("stored", [dict, json.dumps])
def test_a_recording_of_a_held_out_task_is_an_overlap(load, stored):
    rows = load(*(row(1, turns, metadata=stored({"instance_id": "django__django-11099"})) for turns in (1, 2)))
    check_disjoint({"stage 1": rows, "tasks.eval": [Task(instance_id="django__django-11133")]})
    with pytest.raises(InputError, match=r"stage 1 and tasks\.eval overlap in 1 task.*django__django-11099"):
        check_disjoint({"stage 1": rows, "tasks.eval": [Task(instance_id="django__django-11099")]})


def test_a_row_need_not_list_its_tools(env, load):
    (task,) = load(row(tools=None))
    assert play_turns(env, task, [call("bash", command=COMMAND)])[0].reward == 1


def test_the_conversation_becomes_chat_messages(env, load):
    prompt = prompt_of(env, load(row())[0])
    assert [(message.role, message.content) for message in prompt.messages] == [
        ("system", "You fix bugs."),
        ("user", "Fix a."),
        ("assistant", "Looking."),
        ("tool", "a.py #0"),
    ]
    assert prompt.messages[2].calls == (ToolCall(name="bash", arguments={"command": "ls 1/0"}),)
    assert [schema["function"]["name"] for schema in prompt.tools] == ["bash", "view"]


def test_a_conversation_with_no_call_yet_gets_an_example(env, load):
    messages = prompt_of(env, load(row(turns=0))[0]).messages
    assert any(message.calls for message in messages)
    assert messages[-1].content == "Fix a."


def test_a_long_conversation_keeps_its_start_and_its_latest_turns(env, load):
    tools = [tool(f"tool{n}", "Short. " + "More. " * 900, path={"description": "A path. " * 99}) for n in range(4)]
    prompt = prompt_of(env, load(row(turns=80, output="line\n" * 3000, issue="Fix a. " * 2000, tools=tools))[0])
    assert estimate_prompt(prompt) <= env.config.env.max_prompt_tokens
    system, issue, *turns = prompt.messages
    assert system.content == "You fix bugs."
    assert issue.content.startswith("Fix a.")
    assert issue.content.endswith(f"[... {80 - len(turns) // 2} earlier turns left out ...]")
    assert [message.role for message in turns] == ["assistant", "tool"] * (len(turns) // 2)
    assert turns[-1].content.endswith("#79")
    assert [schema["function"]["description"] for schema in prompt.tools] == ["Short"] * 4


def test_a_long_argument_is_cut_in_the_history_and_never_in_the_answer(load):
    long = row(expected_action=action(command="y " * 9000))
    long["responses_create_params"]["input"][4] = action(command="x " * 9000)
    pivot = pivot_of(load(long)[0])
    assert len(pivot.messages[2].calls[0].arguments["command"]) < 4000
    assert len(pivot.expected.arguments["command"]) == 18000


def test_memory_follows_the_row_limit_and_the_rest_is_not_read(tmp_path):
    path = write_tasks(tmp_path / "big.jsonl", [row(n, turns=2, output="word " * 100_000) for n in range(40)])
    with path.open("a") as file:
        file.write("not JSON\n")
    env = environment("env.name=pivot", "env.pivot.max_rows=30")
    tracemalloc.start()
    try:
        tasks = env.load_tasks(str(path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(tasks) == 30
    assert peak < path.stat().st_size / 3


def test_reaching_the_limit_on_rows_is_said(tmp_path, caplog):
    path = write_tasks(tmp_path / "rows.jsonl", [row(1), row(2), row(3)])
    environment("env.name=pivot", "env.pivot.max_rows=2").load_tasks(str(path))
    assert "later rows are not used" in caplog.text


def test_a_row_means_the_same_after_pandas_and_editing():
    edited = row(7, tools=[each | {"type": "Function "} for each in TOOLS]) | {"trajectory_id": 7.0}
    assert read_pivot(edited, "here") == read_pivot(row(7), "here")
    assert read_pivot(row(7, trajectory_id=float("nan")), "here").sources == ("problem problem-3",)


def test_a_held_out_tenth_shares_no_problem_with_training(tmp_path):
    path = write_tasks(tmp_path / "rows.jsonl", [row(n, turns) for turns in (1, 2) for n in range(120)])
    env = environment("env.name=pivot", f"tasks.train={path}", f"tasks.eval={path}:heldout")
    train, held_out = (
        [pivot_of(task).sources for task in env.load_tasks(spec)] for spec in (str(path), f"{path}:heldout")
    )
    assert not {problem for problem, _ in train} & {problem for problem, _ in held_out}
    assert 4 <= len(held_out) == len(set(held_out)) <= 24
    assert len(train) + 2 * len(held_out) == 240


@pytest.mark.parametrize("split", [":train", ""])
def test_a_hub_set_is_streamed_and_held_out_from_its_train_split(monkeypatch, split):
    monkeypatch.setattr(hub, "STREAM_OVER_BYTES", 1000)
    monkeypatch.setattr(hub, "_BLOCK_BYTES", 8192)
    data = "".join(json.dumps(row(n)) + "\n" for n in range(2000)).encode()
    train, held_out = f"hf:org/pivots{split}", "hf:org/pivots:heldout"
    env = environment("env.name=pivot", f"tasks.train={train}", f"tasks.eval={held_out}", "env.pivot.max_rows=60")
    with HubDatasets() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        server.publish("org/pivots", {"train.jsonl": data})
        assert (len(env.load_tasks(train)), len(env.load_tasks(held_out, limit=4))) == (60, 4)
        assert server.bytes_served < len(data) / 5


@pytest.mark.parametrize("ids", [{}, {"metadata": None}, {"metadata": None, "trajectory_id": None}])
def test_two_files_that_share_a_trajectory_are_refused(tmp_path, ids):
    train, held_out = (write_tasks(tmp_path / f"{turns}.jsonl", [row(turns=turns, **ids)]) for turns in (2, 1))
    env = environment("env.name=pivot", f"tasks.train={train}", f"tasks.eval={held_out}")
    env.load_tasks(str(train))
    with pytest.raises(InputError, match=r"tasks\.train and tasks\.eval both have rows"):
        env.load_tasks(str(held_out))


def test_ids_come_from_the_content_and_an_exact_repeat_counts_once(load):
    first, second = load(row(1), row(1), row(2))
    assert [task.instance_id for task in load(row(2), row(1))] == [second.instance_id, first.instance_id]


def test_parquet_gives_the_same_tasks(env, load, tmp_path):
    flat = row()
    for item in flat["responses_create_params"]["input"]:
        if isinstance(item.get("content"), list):
            item["content"] = item["content"][0]["text"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([flat]), tmp_path / "rows.parquet")
    assert pivot_of(env.load_tasks(str(tmp_path / "rows.parquet"))[0]) == pivot_of(load(flat)[0])


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"responses_create_params": None}, "responses_create_params"),
        ({"responses_create_params": {"input": []}}, "responses_create_params.input"),
        ({"expected_action": {"type": "function_call", "name": "bash", "arguments": "{"}}, "expected_action"),
        ({"expected_action": {"type": "dance"}}, "expected_action"),
    ],
)
def test_a_bad_row_is_named_with_its_line_and_field(load, changes, field):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2, field '{field}'"):
        load(row(), row(**changes))


KEYS = st.sampled_from(["type", "role", "content", "name", "arguments", "output", "parameters", "properties", "text"])
WORDS = st.sampled_from(["message", "function_call", "function_call_output", "user", "assistant", "system", "{}"])
VALUES = st.recursive(
    st.none() | st.integers() | WORDS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=6
)
ITEMS = st.lists(st.dictionaries(KEYS, WORDS | VALUES, max_size=3), max_size=3)


@settings(max_examples=150)
@given(ITEMS, ITEMS, st.text(max_size=20), st.integers(1, 300))
def test_any_row_is_played_or_refused_with_a_message(items, tools, answer, budget):
    request = {"input": [*items, {"role": "user", "content": "Go."}], "tools": tools}
    try:
        pivot = fit(read_pivot(row(responses_create_params=request), "here"), budget)
    except InputError as error:
        assert str(error).startswith("here, field")
    else:
        assert match_answer(pivot, call("bash", command=COMMAND) + answer).exact


def test_the_shipped_rows_are_split_by_trajectory_and_each_can_be_answered():
    env = environment("env.name=pivot", "tasks.train=sample-pivot:train", "tasks.eval=sample-pivot:eval")
    tasks = env.load_tasks("sample-pivot:train") + env.load_tasks("sample-pivot:eval")
    assert [play_turns(env, task, env.demonstrate(task).turns)[0].reward for task in tasks] == [1] * 24
