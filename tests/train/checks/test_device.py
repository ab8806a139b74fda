"""Each check passes on a sound machine, and fails on one with the fault that it looks for."""

import json
import math

import pytest
import torch
from bitsandbytes.autograd import _functions as bnb

from deepagents_rl.cli.main import build_app
from deepagents_rl.config import Config, with_values
from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.model import attention, projections
from deepagents_rl.model.decode import drafts
from deepagents_rl.model.hardware import find_hardware
from deepagents_rl.model.random_weights import SHAPES, SMALL_SHAPE
from deepagents_rl.train.checks import device, offline
from deepagents_rl.train.checks.device import DeviceChecks, Finding, findings
from deepagents_rl.train.distributed.workers import Worker, WorkerGroup


def test_the_command_needs_no_network_and_says_what_a_cpu_cannot_check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("It used the network."))
    build_app()(["doctor", "--gpu", "--json"], standalone_mode=False)
    found = {row["check"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}
    assert [name for name, row in found.items() if row["status"] != "ok"] == ["gpu", "graph_replay"]
    assert "say nothing of a GPU" in found["gpu"]["detail"] and "float16" in found["precision"]["detail"]
    assert "tokens a second" in found["cached_logprobs"]["detail"]
    assert "the estimate was" in found["longest_episode"]["detail"]


def test_the_command_fails_on_a_slow_path_and_refuses_an_unknown_shape(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"org/other is not known offline.*Qwen/Qwen3-1\.7B"):
        build_app()(["doctor", "--gpu", "--set=model.id=org/other"], standalone_mode=False)
    monkeypatch.setattr(offline, "check_offline", lambda _: [("graph_replay", Finding("warn", "slow"))])
    with pytest.raises(DarlError, match="failed: graph_replay"):
        build_app()(["doctor", "--gpu"], standalone_mode=False)


def test_the_shapes_have_the_published_numbers_of_weights():
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        sizes = [AutoModelForCausalLM.from_config(shape).num_parameters() for shape in SHAPES.values()]
    assert [round(size / 1e9, 2) for size in sizes] == [0.49, 1.54, 1.72, 4.02, 1.72, 4.02]


@pytest.fixture
def checks():
    hardware = find_hardware()
    config = hardware.settle(with_values(Config(), {"model.quantize": "nf4", "model.dtype": "float16"}))
    with offline.random_worker(SMALL_SHAPE, config, hardware) as worker:
        yield DeviceChecks(WorkerGroup(worker))


def altered(owner, name, change):
    """A fault that changes what a function gives."""
    real = getattr(owner, name)
    return owner, name, lambda *arguments, **options: change(real(*arguments, **options))


def raises(error):
    def fail(*_):
        raise error

    return fail


SDPA = attention.scaled_dot_product_attention
KEYS_GET_NO_GRADIENT = (
    attention,
    "scaled_dot_product_attention",
    lambda q, k, *rest, **options: SDPA(q, k.detach() + 0 * k, *rest, **options),
)
FAULTS = [
    ("nf4", altered(bnb.MatMul4Bit, "backward", lambda grads: (1.1 * grads[0], *grads[1:])), "products differ"),
    ("nf4", altered(device, "quantize_4bit", lambda packed: (packed[0] & 0xEE, packed[1])), "rounds weights"),
    ("precision", altered(projections._Norm, "forward", lambda x: x.to(torch.float8_e5m2).to(x.dtype)), "float32"),
    ("precision", altered(projections._LeanMlp, "forward", lambda x: x * 1e6), "nan"),
    ("cached_logprobs", (projections, "_adapters", lambda _: []), "differ"),
    ("drafts", (drafts.Lookup, "guess", lambda *_: None), "no draft accepted"),
    ("drafts", (projections, "_adapters", lambda _: []), "differ"),
    ("packed_gradient", KEYS_GET_NO_GRADIENT, "GRPO step's gradient differs"),
    ("packed_gradient", (Worker, "apply", lambda _: None), "moved the adapter by 0."),
    ("warm_start_step", KEYS_GET_NO_GRADIENT, "gradient differs"),
    ("warm_start_step", (Worker, "measure_sft_loss", lambda *_: 2.0), "from 2.000 to 2.000"),
    ("longest_episode", altered(attention.Causal, "__call__", lambda x: x * math.nan), "not finite"),
    ("longest_episode", (attention.Causal, "__call__", raises(torch.OutOfMemoryError("full"))), "Out of memory"),
]


@pytest.mark.parametrize(("name", "fault", "words"), FAULTS, ids=[f"{name}-{words}" for name, _, words in FAULTS])
def test_a_check_fails_on_its_fault(checks, monkeypatch, name, fault, words):
    monkeypatch.setattr(*fault)
    ((_, found),) = findings({name: checks.all()[name]})
    assert found.status == "fail" and words in found.detail, found


def stuck(step):
    """A recording that does not read its new inputs."""
    outputs = step()
    return lambda: outputs


@pytest.mark.parametrize(
    ("capture", "status"), [(lambda step: step, "ok"), (stuck, "fail"), (raises(RuntimeError("refused")), "warn")]
)
def test_a_replayed_rollout_is_compared_with_an_eager_one(checks, capture, status):
    checks.worker.policy.capture, checks._on_gpu = capture, True
    checks.worker.policy.batch_size = 3
    assert checks.graph_replay().status == status
