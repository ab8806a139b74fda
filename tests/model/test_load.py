import errno
import os
import shutil
from itertools import compress

import pytest
import torch
from huggingface_hub import constants, file_download

from deepagents_rl.agent.policies.local import open_local_policy
from deepagents_rl.config import Config, with_values
from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.model import hardware
from deepagents_rl.model import load as loading
from deepagents_rl.model.hardware import find_hardware, gpu_hardware
from deepagents_rl.model.load import load_model
from deepagents_rl.model.memory import GB, Footprint, plan_memory
from deepagents_rl.model.random_weights import SHAPES
from deepagents_rl.publishing.estimate import T4
from deepagents_rl.train.grpo.packing import Example, backpropagate
from tests.standins.hub import HubStandIn
from tests.standins.loopback import Reply
from tests.tiny_model import make_tiny_model
from tests.training import game_config, load_tiny, plain_logprobs, play_game

QWEN_1_5B, QWEN3_4B = SHAPES["Qwen/Qwen2.5-Coder-1.5B-Instruct"], SHAPES["Qwen/Qwen3-4B-Instruct-2507"]
BUILT_FOR = ["sm_70", "sm_75", "sm_80", "sm_90a", "compute_120"]
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_qlora_is_double_quantised_nf4_with_float32_adapters_on_seven_projections(tiny_model):
    local = load_tiny(game_config(tiny_model, model__quantize="nf4", model__dtype="float16"))
    quantised = local.model.model.layers[0].mlp.up_proj.base_layer
    assert (quantised.weight.quant_type, quantised.weight.quant_state.nested) == ("nf4", True)
    assert quantised.compute_dtype == torch.float16
    lora = local.adapter.peft_config["default"]
    assert (lora.r, lora.lora_alpha) == (16, 32)
    assert len(local.trainable()) == 2 * 7 * 2
    assert {weight.dtype for weight in local.trainable().values()} == {torch.float32}


def test_no_layer_is_replaced_by_code_from_the_hub(tiny_model):
    assert not load_tiny(game_config(tiny_model)).model.use_kernels


def test_fused_projections_are_all_adapted(tmp_path):
    local = load_tiny(game_config(make_tiny_model(tmp_path, "phi3")))
    assert {name.split(".")[-4] for name in local.trainable()} == {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("architecture", "quantize", "targets"),
    [
        ("mixtral", "nf4", ATTENTION),
        ("phimoe", "none", ATTENTION),  # its router is a linear layer, and chooses at random in training mode
        ("qwen2_moe", "none", ATTENTION),  # peft would take its shared expert's names for the stacked experts
        ("aria_text", "none", ATTENTION | {"gate_proj", "up_proj", "down_proj"}),
    ],
)
def test_a_mixture_of_experts_trains_around_its_experts(tmp_path, caplog, architecture, quantize, targets):
    experts = {"num_local_experts": 4, "num_experts": 4, "moe_intermediate_size": 16}
    folder = make_tiny_model(tmp_path / "base", architecture, **experts, shared_expert_intermediate_size=16)
    config = game_config(folder, model__quantize=quantize)
    with caplog.at_level("INFO", "deepagents_rl"):
        local = load_tiny(config)
    assert {name.split(".")[-4] for name in local.trainable()} == targets
    assert f"LoRA trains the projections {', '.join(sorted(targets))}." in caplog.text and "no LoRA" in caplog.text

    played = [attempt.tokens for attempt in play_game(local, config, ["same"] * 2)]
    plain = torch.cat([plain_logprobs(local.model, tokens, 0.8) for tokens in played])
    cached = [logprob for tokens in played for logprob in compress(tokens.logprobs, tokens.mask)]
    assert cached == pytest.approx(plain.tolist(), abs=2e-4)
    expected = torch.autograd.grad(plain.sum(), list(local.trainable().values()))
    backpropagate(
        local,
        list(map(Example.of, played)),
        lambda _, scores: sum(each.logprobs.sum() for each in scores),
        temperature=0.8,
        pack_tokens=512,
        checkpointing=True,
    )
    torch.testing.assert_close(tuple(w.grad for w in local.trainable().values()), expected, atol=1e-3, rtol=1e-3)

    local.save_adapter(tmp_path / "adapter")
    assert load_tiny(game_config(tmp_path), trained=False).trainable().keys() == local.trainable().keys()


def test_a_model_with_no_linear_projections_is_not_trained(tmp_path):
    with pytest.raises(DarlError, match="no projections that an adapter can train"):
        load_tiny(game_config(make_tiny_model(tmp_path, "gpt2")))


def test_an_adapter_names_its_base_and_reloads_trainable(tiny_model, tmp_path):
    saved = load_tiny(game_config(tiny_model))
    saved.save_adapter(tmp_path / "adapter")
    again = load_tiny(game_config(tmp_path), trained=False)
    assert again.resolved.id == str(tiny_model)
    assert again.trainable().keys() == saved.trainable().keys()
    assert all(torch.equal(weight, saved.trainable()[name]) for name, weight in again.trainable().items())
    assert not open_local_policy(Config(), str(tmp_path / "adapter")).local.trainable()


def test_the_first_default_that_loads_is_taken_and_the_others_are_explained(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "DEFAULT_MODELS", (str(tmp_path), str(tiny_model), "/never/tried"))
    resolved = load_model(find_hardware().settle(Config()), find_hardware()).resolved
    assert (resolved.id, list(resolved.rejected)) == (str(tiny_model), [str(tmp_path)])


def test_a_named_model_has_no_substitute(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load_tiny(game_config(tmp_path / "missing"))
    with pytest.raises(DarlError, match=r"cannot be loaded.*model\.id"):
        load_tiny(game_config(tmp_path))


@pytest.mark.parametrize(
    ("file", "trouble", "words"),
    [
        ("model.safetensors", "cut", "cut off"),
        ("tokenizer.json", "cut", "cut off"),
        ("chat_template.jinja", "cut", "cut off"),
        ("generation_config.json", "cut", "cut off"),
        ("config.json", "cut", "cut off"),
        ("model.safetensors", "full", "disk filled up"),
    ],
)
def test_a_download_that_fails_halfway_takes_no_other_model_and_is_done_again(
    tiny_model, tmp_path, monkeypatch, file, trouble, words
):
    content, real = (tiny_model / file).read_bytes(), file_download.http_get
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # a client keeps the address that it began with
    monkeypatch.setattr(loading, "DEFAULT_MODELS", ("org/first", str(tiny_model)))
    config = find_hardware().settle(Config())

    def download(url, target, **options):
        if trouble == "full" and options["expected_size"] == len(content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(url, target, **options, _nb_retries=0)

    with HubStandIn() as hub:
        hub.aim(monkeypatch)
        hub.add_model("org/first", tiny_model)
        hub.fail(f"GET .*/{file}", Reply(b"", headers={"Content-Length": len(content)}))
        with monkeypatch.context() as patch, pytest.raises(DarlError, match=words):
            patch.setattr(file_download, "http_get", download)
            load_model(config, find_hardware())
        hub.failures.clear()
        assert load_model(config, find_hardware()).resolved.id == "org/first"


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_model_folder_that_was_half_copied_is_named(tiny_model, tmp_path, file):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    os.truncate(folder / file, (folder / file).stat().st_size // 2)
    with pytest.raises(DarlError, match="cannot be loaded"):
        load_model(game_config(folder), find_hardware())


def test_an_architecture_that_the_cache_would_run_wrongly_is_refused(tmp_path):
    make_tiny_model(tmp_path, "lfm2", layer_types=["conv", "full_attention"], num_hidden_layers=2)
    with pytest.raises(DarlError, match="not a plain attention decoder"):
        load_model(game_config(tmp_path), find_hardware())


@pytest.mark.parametrize(
    ("capability", "memory", "profile", "dtype"),
    [
        ((7, 5), 15, "t4", "float16"),
        ((7, 0), 16, "v100", "float16"),
        ((8, 9), 22, "l4", "bfloat16"),
        ((9, 0), 79, "a100", "bfloat16"),
    ],
)
def test_profiles_fill_only_what_the_user_left(capability, memory, profile, dtype):
    card = gpu_hardware("GPU", capability, memory * GB, BUILT_FOR)
    config = card.settle(with_values(Config(), {"train.group_size": 3}))
    assert (card.profile, config.model.dtype, config.model.quantize) == (profile, dtype, "nf4")
    assert config.train.group_size == 3


def test_a_gpu_that_torch_cannot_use_is_not_silently_replaced_by_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert find_hardware().profile == "cpu"
    (tmp_path / "nvidia0").touch()
    with pytest.raises(DarlError, match="matches the driver"):
        find_hardware()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert find_hardware().profile == "cpu"


def test_old_gpus_are_refused_by_name():
    with pytest.raises(DarlError, match="Tesla P100 is too old"):
        gpu_hardware("Tesla P100", (6, 0), 16 * GB, ["sm_60", "sm_75"])
    with pytest.raises(DarlError, match=r"V100 is too old.*needs 7\.5"):
        gpu_hardware("V100", (7, 0), 16 * GB, ["sm_75", "sm_80"])
    with pytest.raises(InputError, match="Tesla T4 has no bfloat16"):
        T4.settle(with_values(Config(), {"model.dtype": "bfloat16"}))


def test_a_4b_model_at_8192_tokens_is_planned_into_a_t4():
    config = T4.settle(with_values(Config(), {"env.max_episode_tokens": 8192}))
    plan = plan_memory(QWEN3_4B, config, T4)
    assert plan.peak_bytes <= T4.memory
    assert plan.checkpointing
    assert not plan.merge
    assert plan_memory(QWEN_1_5B, T4.settle(Config()), T4).merge


def test_a_run_that_cannot_fit_is_refused_before_loading():
    with pytest.raises(DarlError, match=r"needs about .* env\.max_episode_tokens"):
        plan_memory(QWEN3_4B, T4.settle(with_values(Config(), {"env.max_episode_tokens": 65536})), T4)


def test_the_estimate_counts_the_real_weights(tiny_model):
    config = game_config(tiny_model)
    model = load_tiny(config).model
    real = sum(weight.numel() for name, weight in model.named_parameters() if "base_layer" in name)
    assert Footprint(model.config, config).projections == real


def test_the_estimate_counts_experts_which_nf4_does_not_shrink(tmp_path):
    config = game_config(make_tiny_model(tmp_path, "mixtral"), model__quantize="nf4")
    model = load_tiny(config).model
    experts = [weight for name, weight in model.named_parameters() if ".experts." in name]
    assert {weight.dtype for weight in experts} == {model.dtype}
    assert Footprint(model.config, config).experts == sum(weight.numel() for weight in experts)
