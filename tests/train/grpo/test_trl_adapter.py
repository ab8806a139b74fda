"""Our step against stock TRL's, on the same episodes."""

import dataclasses
import inspect
import math

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model_state_dict
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTTrainer

from deepagents_rl.errors import DarlError
from deepagents_rl.model import attention
from deepagents_rl.model.memory import Footprint
from deepagents_rl.records import Tokens
from deepagents_rl.train.distributed.ranks import Ranks
from deepagents_rl.train.grpo import gradients, packing
from deepagents_rl.train.grpo.groups import Sample
from deepagents_rl.train.grpo.trl_adapter import Grpo
from tests.tiny_model import make_tiny_model
from tests.training import game_config, load_tiny, play_game

REWARDS = [[0.1, 1.0, 0.0, 0.4], [0.3, 0.3, 0.3, 0.3], [None, 0.2, 0.0, 1.0], [0.5, 0.0, 1.0, 0.5]]
"""An ordinary group, a flat one, one with a fault, and one where two episodes have no advantage."""


def make_groups(local, config, rewards=REWARDS):
    attempts = iter(play_game(local, config, [f"task {n}" for n, group in enumerate(rewards) for _ in group]))
    groups = [[Sample(next(attempts).tokens, reward) for reward in group] for group in rewards]
    first, second = groups[0][0].tokens, groups[0][1].tokens
    # Episodes that begin alike, and one that repeats another whole, share tokens in a pack.
    grown = {name: getattr(first, name) + getattr(second, name) for name in ("completion_ids", "mask", "logprobs")}
    groups[0][1] = groups[0][1]._replace(tokens=first.replace(**grown))
    groups[0][2] = groups[0][2]._replace(tokens=first)
    return [[Sample(None, None) if s.reward is None else s for s in group] for group in groups]


def make_grpo(local, config, tmp_path, **plan):
    return Grpo(dataclasses.replace(local, plan=dataclasses.replace(local.plan, **plan)), config, Ranks(), tmp_path)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def grads(local):
    return flat(weight.grad for weight in local.trainable().values())


def assert_close(ours, theirs, tolerance=1e-4):
    assert theirs.norm() > 0
    assert (ours - theirs).norm() <= tolerance * theirs.norm()


COMMON = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}


def stock_step(local, config, groups, tmp_path, *, stale=False, reference=None, **settings):
    """One step of `GRPOTrainer.train()`: the loss, the clipped gradients and the new weights."""
    samples = [sample for group in groups for sample in group]
    blank = Tokens(prompt_ids=(7,), completion_ids=(7,), mask=(0,), logprobs=(0.0,))
    tokens, seen = [sample.tokens or blank for sample in samples], {}
    rollout = {
        "prompt_ids": [list(t.prompt_ids) for t in tokens],
        "completion_ids": [list(t.completion_ids) for t in tokens],
        "logprobs": [list(t.logprobs) for t in tokens],
        "env_mask": [list(t.mask) for t in tokens],
    }

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            seen["grads"] = grads(local)

    class Stale(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | {"old_per_token_logps": batch["sampling_per_token_logps"]}

    arguments = GRPOConfig(
        str(tmp_path),
        max_steps=1,
        num_generations=4,
        per_device_train_batch_size=len(samples),
        temperature=config.train.temperature,
        learning_rate=config.train.learning_rate,
        **{"loss_type": "dapo", "scale_rewards": "none", "beta": 0.0, **settings, **COMMON},
    )
    trainer = (Stale if stale else GRPOTrainer)(
        model=local.adapter,
        args=arguments,
        processing_class=local.tokenizer,
        train_dataset=Dataset.from_dict({"prompt": ["x"] * len(groups)}),
        rollout_func=lambda prompts, trainer: dict(rollout),
        reward_funcs=lambda **_: [sample.reward for sample in samples],
        callbacks=[Watch()],
    )
    if reference is not None:
        copies = [weight for name, weight in local.adapter.named_parameters() if ".ref." in name]
        torch.nn.utils.vector_to_parameters(reference, copies)
    return trainer.train().training_loss, seen["grads"], flat(local.trainable().values())


@pytest.mark.parametrize(
    ("architecture", "quantize", "plan"),
    [
        ("llama", "none", {"pack_tokens": 10_000}),
        ("llama", "none", {"pack_tokens": 1}),
        ("qwen3", "none", {"pack_tokens": 120, "checkpointing": True}),
        ("qwen2", "nf4", {"pack_tokens": 120}),
        ("qwen2", "nf4", {"pack_tokens": 120, "checkpointing": True, "on_gpu": True}),
        ("gemma2", "none", {"pack_tokens": 120, "checkpointing": True}),
    ],
)
def test_loss_gradients_and_update_equal_stock_trl(tmp_path, monkeypatch, architecture, quantize, plan):
    monkeypatch.setattr(packing, "LOGIT_CHUNK", 7)
    monkeypatch.setattr(packing, "_SHORTEST_TRUNK", 4)
    monkeypatch.setattr(attention, "_QUERY_CHUNK", 16)
    on_gpu = (plan := dict(plan)).pop("on_gpu", False)
    monkeypatch.setattr(attention, "on_gpu", lambda _: on_gpu)
    special = {"sliding_window": 24, "attn_logit_softcapping": 2.0} if architecture == "gemma2" else {}
    config = game_config(make_tiny_model(tmp_path / "model", architecture, **special), model__quantize=quantize)
    ours, theirs = load_tiny(config), load_tiny(config)
    theirs.model.set_attn_implementation("eager")
    before, groups = flat(ours.trainable().values()), make_groups(ours, config)
    loss, gradient, weights = stock_step(theirs, config, groups, tmp_path)

    grpo = make_grpo(ours, config, tmp_path, **plan)
    assert grpo.compute_gradients(groups, step=1, stale=False).loss == pytest.approx(loss, abs=1e-5)
    assert_close(grads(ours), gradient)
    grpo.apply()
    assert_close(flat(ours.trainable().values()) - before, weights - before, 0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_rewards": "group", "loss_type": "grpo"},
        {"scale_rewards": "batch", "loss_type": "dr_grpo", "epsilon": 0.01, "epsilon_high": 0.02},
        {"loss_type": "cispo", "epsilon_high": 1.01},
        {"beta": 0.5},
    ],
    ids=str,
)
def test_each_setting_of_the_loss_means_what_it_does_in_trl(tiny_model, tmp_path, settings):
    config = game_config(tiny_model, train__learning_rate=3e-3, **{f"train__{k}": v for k, v in settings.items()})
    ours, theirs = load_tiny(config), load_tiny(config)
    at_first, groups = flat(ours.trainable().values()), make_groups(ours, config)
    grpo = make_grpo(ours, config, tmp_path, pack_tokens=40)
    grpo.compute_gradients(groups, step=1, stale=False)
    grpo.apply()
    torch.save(grpo.optimizer.state_dict(), tmp_path / "saved")
    resumed = make_grpo(ours, config, tmp_path, pack_tokens=40)
    resumed.restore(get_peft_model_state_dict(ours.adapter), torch.load(tmp_path / "saved", weights_only=True))
    update = resumed.compute_gradients(groups, step=2, stale=True)

    theirs.model.load_state_dict(ours.model.state_dict())
    more = {"reference": at_first} if "beta" in settings else {}
    loss, gradient, _ = stock_step(
        theirs, config, groups, tmp_path, stale=True, max_completion_length=3 * 6, **settings, **more
    )
    assert update.loss == pytest.approx(loss, abs=1e-5)
    assert_close(grads(ours), gradient, 1e-3)


def test_the_ratio_is_one_on_policy_and_corrects_stale_episodes(tiny_model, tmp_path):
    config = game_config(tiny_model, train__learning_rate=3e-3)
    ours, theirs = load_tiny(config), load_tiny(config)
    attempts = play_game(ours, config, ["task"] * 4)
    groups = [[Sample(attempt.tokens, reward) for attempt, reward in zip(attempts, REWARDS[0], strict=True)]]
    grpo = make_grpo(ours, config, tmp_path)

    fresh = grpo.compute_gradients(groups, step=1, stale=True)
    assert fresh.metrics["train/importance_ratio"] == pytest.approx(1, abs=1e-4)
    assert fresh.metrics["train/logprob_gap"] < 1e-4
    grpo.apply()
    stale = grpo.compute_gradients(groups, step=2, stale=True)
    assert abs(stale.metrics["train/importance_ratio"] - 1) > 0.01

    theirs.model.load_state_dict(ours.model.state_dict())
    loss, gradient, _ = stock_step(theirs, config, groups, tmp_path, stale=True)
    assert stale.loss == pytest.approx(loss, abs=1e-5)
    assert_close(grads(ours), gradient)
    assert stale.loss != pytest.approx(grpo.compute_gradients(groups, step=2, stale=False).loss, abs=1e-3)


@pytest.fixture
def bench(tiny_model, tmp_path):
    config = game_config(tiny_model)
    local = load_tiny(config)
    return make_grpo(local, config, tmp_path), local, make_groups(local, config)


def test_flat_groups_cost_no_pass_but_stay_in_the_denominator(bench):
    grpo, local, groups = bench
    computed = []
    local.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    assert grpo.compute_gradients([groups[1]], step=1, stale=False).loss is None
    assert not computed

    alone = grpo.compute_gradients([groups[0]], step=1, stale=False).loss
    work = sum(computed)
    beside = grpo.compute_gradients(groups[:2], step=1, stale=False).loss
    trained = [sum(sum(sample.tokens.mask) for sample in group) for group in groups[:2]]
    assert sum(computed) == 2 * work
    assert beside == pytest.approx(alone * trained[0] / sum(trained))


def test_no_token_of_a_group_is_computed_twice(bench):
    grpo, local, groups = bench
    computed = []
    local.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    grpo.compute_gradients([groups[0]], step=1, stale=False)
    sequences = [sample.tokens.prompt_ids + sample.tokens.completion_ids for sample in groups[0]]
    assert sum(computed) == len({ids[:length] for ids in sequences for length in range(1, len(ids))})


def test_logits_exist_only_at_trained_positions_and_in_chunks(bench, monkeypatch):
    grpo, local, groups = bench
    monkeypatch.setattr(packing, "LOGIT_CHUNK", 5)
    rows = []
    local.model.get_output_embeddings().register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    grpo.compute_gradients([groups[0]], step=1, stale=False)
    assert (max(rows), sum(rows)) == (5, sum(sum(sample.tokens.mask) for sample in groups[0]))


def test_a_fault_is_not_a_zero_and_a_lone_score_is_dropped(bench):
    grpo, _, groups = bench
    gap, (a, b, *_) = Sample(None, None), groups[3]
    assert grpo.compute_gradients([[a, b._replace(reward=a.reward), gap, gap]], step=1, stale=False).loss is None
    alone = grpo.compute_gradients([groups[0]], step=1, stale=False).loss
    assert grpo.compute_gradients([groups[0], [a, gap, gap, gap]], step=1, stale=False).loss == pytest.approx(alone)


def test_running_out_of_memory_halves_the_pack_and_gives_the_same_gradient(bench, monkeypatch):
    grpo, local, groups = bench
    grpo.compute_gradients(groups, step=1, stale=False)
    expected, real, room = grads(local), gradients.backpropagate, [512]

    def cramped(*arguments, pack_tokens, **more):
        real(*arguments, pack_tokens=pack_tokens, **more)  # so that a half-done gradient is left behind
        if pack_tokens > room[0]:
            raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(gradients, "backpropagate", cramped)
    grpo.gradients.pack_tokens = 2048
    grpo.compute_gradients(groups, step=1, stale=False)
    assert grpo.gradients.pack_tokens == 512
    assert_close(grads(local), expected)
    room[0] = 0
    with pytest.raises(DarlError, match=r"env\.max_episode_tokens"):
        grpo.compute_gradients(groups, step=1, stale=False)


def test_float16_keeps_float32_adapters_and_scales_the_loss(tiny_model, tmp_path):
    exact, half = (load_tiny(game_config(tiny_model, model__dtype=dtype)) for dtype in ("float32", "float16"))
    config = game_config(tiny_model)
    groups = make_groups(exact, config)
    make_grpo(exact, config, tmp_path).compute_gradients(groups, step=1, stale=False)
    grpo = make_grpo(half, config, tmp_path)
    assert grpo.gradients.scales[0] > 1
    grpo.gradients.scales = (2.0**40, *grpo.gradients.scales)  # overflows, so the pass is repeated with the next
    assert not grpo.compute_gradients(groups, step=1, stale=False).non_finite
    assert_close(grads(half), grads(exact), 0.03)
    grpo.apply()
    assert {weight.dtype for weight in half.trainable().values()} == {torch.float32}


def test_the_estimate_covers_what_a_gpu_keeps_for_the_backward_pass(tmp_path, monkeypatch):
    model = make_tiny_model(tmp_path, "qwen3", intermediate_size=384, num_hidden_layers=4)
    config = game_config(model, model__dtype="float16", model__quantize="nf4", model__lora_rank=1)
    local, kept, sizes = load_tiny(config), {}, []
    fused = attention.scaled_dot_product_attention
    monkeypatch.setattr(attention, "on_gpu", lambda _: True)
    # A CPU would keep the mask, which a GPU never makes.
    monkeypatch.setattr(attention, "scaled_dot_product_attention", lambda q, k, v, mask, scale: fused(q, k, v))

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def loss(members, scores):
        for weight in local.model.parameters():
            kept.pop(weight.untyped_storage().data_ptr(), None)
        sizes.append(sum(storage.nbytes() for storage in kept.values()))
        return scores[0].logprobs.sum()

    examples = [packing.Example((3,) * 200 + (own,) * 51, (250,)) for own in range(4, 8)]
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        packing.backpropagate(local, examples, loss, temperature=1.0, pack_tokens=204, checkpointing=False)
    assert 4 * Footprint(local.model.config, config).layer(400, 4 * 200, True) == pytest.approx(sizes[0], rel=0.05)


def test_a_non_finite_gradient_is_not_applied(bench):
    grpo, local, groups = bench
    next(iter(local.trainable().values())).register_hook(lambda gradient: gradient * math.nan)
    assert grpo.compute_gradients(groups, step=1, stale=False) == (None, {}, True)
    assert all(weight.grad is None for weight in local.trainable().values())


def test_the_private_parts_of_trl_that_we_use_are_as_we_know_them(bench):
    def parameters(function):
        return list(inspect.signature(function).parameters)

    assert parameters(GRPOTrainer._generate_and_score_completions) == ["self", "inputs"]
    assert parameters(GRPOTrainer._compute_loss) == ["self", "model", "inputs"]
    assert parameters(SFTTrainer.__mro__[-2].training_step) == ["self", "model", "inputs", "num_items_in_batch"]
    loss = inspect.getsource(GRPOTrainer._compute_loss)
    assert "per_token_logps, entropies, aux_loss = self._get_per_token_logps_and_entropies(" in loss
    assert 'inputs.get("old_per_token_logps")' in loss
    assert "self._n_gpu" in inspect.getsource(GRPOConfig.n_gpu.fget)
    assert isinstance(bench[0]._trainer._metrics["train"], dict)
