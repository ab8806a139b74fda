"""Environments in the wording of a config."""

import json
import re
from pathlib import Path

import pytest

from deepagents_rl.envs import make_env
from deepagents_rl.envs.agent import AgentSession
from deepagents_rl.envs.shell import ShellSession, last_turn
from deepagents_rl.recipes import load_recipe
from deepagents_rl.records import Stop
from deepagents_rl.tools.parsing.fences import fenced
from tests.envs.playing import Failing, calc_task, call, environment, play_turns, sandbox

SUBMIT = fenced("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git add -A && git diff --cached")
TRICKY = "{{ 7 * 7 }} {% if %} {issue} <b>&</b> $HOME \\1"


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return calc_task(tmp_path_factory.mktemp("calc")).replace(problem_statement=f"add is wrong. {TRICKY}")


def mini_coder(*overrides):
    return make_env(load_recipe("repair", overrides), sandbox())


def test_the_repair_recipe_plays_in_that_models_form(task):
    turns = [
        "THOUGHT: Look.\n\n" + fenced(f"cd /testbed && echo '{TRICKY}' && exit 3"),
        "It is done, I think.",
        fenced("ls") + "\n" + fenced("ls"),
        fenced("echo not yet; echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
        fenced("sed 's/a - b/a + b/' /testbed/calc.py > new && mv new calc.py"),
        SUBMIT,
        fenced("rm calc.py"),
    ]
    [episode] = play_turns(mini_coder(), task, turns)
    assert (episode.stop, episode.resolved, len(episode.turns)) == (Stop.FINISHED, True, 6)
    assert [message.role for message in episode.prompt] == ["system", "user"] and not episode.tools
    assert episode.prompt[1].content.startswith(f"<pr_description>\nadd is wrong. {TRICKY}\n</pr_description>")
    failed, prose, two, _, silent, last = (turn.observation for turn in episode.turns)
    assert failed == f"<returncode>3</returncode>\n<output>\n{TRICKY}\n</output>"
    assert "yours had 0." in prose and "yours had 2." in two
    assert (silent, last) == ("<returncode>0</returncode>\n<output>\n</output>", "")


def test_long_texts_are_cut_inside_their_templates(task):
    env = mini_coder("env.max_prompt_tokens=500", "env.max_observation_tokens=200")
    [episode] = play_turns(env, task.replace(problem_statement="word " * 9000), [fenced("seq 99999")])
    request, result = episode.prompt[1].content, episode.turns[0].observation
    assert len(request) < 1750 and "characters cut" in request and request.endswith("</instructions>")
    assert len(result) < 700 and result.startswith("<returncode>0<") and result.endswith("99999\n</output>")


def test_only_the_chosen_fence_runs_and_the_worked_example_is_left_out(task):
    env = mini_coder("env.shell.fence=act", "env.worked_example=true", "env.force_first_tool=true")
    quoting = fenced("cat <<'EOF'\n```\nEOF", "act").replace("````", "```")
    turns = [fenced("echo no"), f"{fenced('echo no')}\n{quoting}", last_turn(env.config.env, "Done.")]
    [episode] = play_turns(env, task, [*turns, "unused"], grader=Failing())
    assert [len(turn.calls) for turn in episode.turns] == [1, 0, 1, 1] and len(episode.prompt) == 2
    assert "calc.py" in episode.turns[0].observation and "<output>\n```\n<" in episode.turns[2].observation


def test_the_other_environments_take_their_own_tables(task):
    settings = ["env.agent.result={{ exit_code }}>{{ output }}", "env.agent.task=A {{ files }}: {{ issue }}"]
    settings += ["env.localize.system=Point.", "env.localize.task=L {{ issue }}"]
    [agent] = play_turns(environment(*settings), task, [call("execute", command="echo hi"), call("ls", path="pkg")])
    assert re.fullmatch(r"A README\.md calc\.py .*: add is wrong\..*", agent.prompt[-1].content)
    assert [turn.observation[:10] for turn in agent.turns] == ["0>hi\n", "pkg/one.py"]
    [localize] = play_turns(environment(*settings, "env.name=localize"), task, ["calc.py"])
    assert (localize.prompt[0].content, localize.prompt[-1].content) == ("Point.", f"L {task.problem_statement}")


@pytest.mark.parametrize(("name", "session"), [("agent", AgentSession), ("shell", ShellSession)])
def test_the_prompt_and_results_need_no_workspace(task, name, session):
    env = environment(f"env.name={name}")
    with env.open(task) as played:
        note = played.prompt.messages[-1].content.split("\n")[1]
        note = "" if note.startswith("Issue") else note
        assert session.opening(env.config.env, task.problem_statement, played.files, note) == played.prompt
        step = played.step(fenced("echo a; false") if name == "shell" else call("execute", command="echo a; false"))
    assert step.observations == (session.command_result(env.config.env, "a\n", 1),)


def test_a_recorded_episode_of_that_agent_gets_the_results_that_it_had(shared_data, tmp_path):
    messages = json.loads((shared_data / "trajectories" / "fenced-bash.traj.json").read_text())
    turns, results = [m["content"] for m in messages[2::2]], [m["content"] for m in messages[3::2]]
    source = results[3].partition("<output>\n")[2].removesuffix("</output>")
    task = calc_task(tmp_path)
    (Path(task.repo) / "tests" / "missing_colon.py").write_text(source)
    [episode] = play_turns(mini_coder("env.shell.fence=mswea_bash_command"), task, turns, grader=Failing())
    assert [turn.observation for turn in episode.turns[3:7]] == results[3:7]
    assert (episode.stop, len(episode.turns)) == (Stop.FINISHED, len(turns))
    assert episode.patch.partition("@@")[2] == results[-1].partition("@@")[2]
