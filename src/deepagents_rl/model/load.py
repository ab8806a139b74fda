"""Loading a model and its LoRA adapter."""

import gc
import logging
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from deepagents_rl.config import Config
from deepagents_rl.config.training import DEFAULT_MODELS
from deepagents_rl.errors import DarlError
from deepagents_rl.model.chat import ChatFormat
from deepagents_rl.model.control_tokens import without_untrained_tags
from deepagents_rl.model.decode.runner import cached_logits
from deepagents_rl.model.hardware import Hardware, memory_errors, release_freed_memory
from deepagents_rl.model.locate import DownloadCut, Located, first_line, locate, unloadable
from deepagents_rl.model.memory import MemoryPlan, plan_memory
from deepagents_rl.records import Record

log = logging.getLogger(__name__)

_MLP_PROJECTIONS = {"gate_proj", "up_proj", "down_proj"}


class ResolvedModel(Record):
    """The content of `resolved_model.json`."""

    id: str
    revision: str | None
    adapter: str | None
    quantize: str
    dtype: str
    device: str
    reason: str
    rejected: dict[str, str]

    @property
    def name(self) -> str:
        """A `model.id` that loads the same weights again."""
        return self.adapter or (f"{self.id}@{self.revision}" if self.revision else self.id)


@dataclass(frozen=True)
class LocalModel:
    """A loaded model, with all that playing and training need of it."""

    model: Any
    """The transformers model, with any LoRA layers inside it."""
    adapter: Any
    """The peft wrapper around `model`, or None."""
    tokenizer: Any
    chat: ChatFormat
    resolved: ResolvedModel
    plan: MemoryPlan

    @property
    def device(self) -> torch.device:
        return self.model.device

    def trainable(self) -> dict[str, torch.Tensor]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def autocast(self) -> AbstractContextManager[object]:
        dtype = self.model.dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)

    def save_adapter(self, folder: Path) -> None:
        self.adapter.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # peft's is an empty form


def load_model(config: Config, hardware: Hardware, token: str | None = None, *, training: bool = False) -> LocalModel:
    """The model that `config` names, or the first default that loads. `config` is settled for the hardware."""
    transformers.logging.disable_progress_bar()
    if config.model.id:
        return _load(config.model.id, config, hardware, token, training, {})
    rejected: dict[str, str] = {}
    for name in DEFAULT_MODELS:
        try:
            return _load(name, config, hardware, token, training, rejected)
        except DownloadCut:
            raise
        except DarlError as error:
            log.warning("%s Trying the next default model.", error)
            rejected[name] = str(error)
        gc.collect()
        release_freed_memory()
    raise DarlError(f"None of the default models loads ({', '.join(rejected)}). The log says why; set model.id.")


def _load(
    name: str, config: Config, hardware: Hardware, token: str | None, training: bool, rejected: dict[str, str]
) -> LocalModel:
    found = locate(name, token)
    plan = plan_memory(found.config, config, hardware, training=training)
    log.info("Loading %s (%s, quantize=%s) on %s", name, config.model.dtype, config.model.quantize, hardware.name)
    source = {"revision": found.revision, "token": token, "trust_remote_code": False}
    options = load_options(config, hardware) | _steady_rope(found.config, config)
    try:
        tokenizer = AutoTokenizer.from_pretrained(found.id, **source)
        with memory_errors():
            # By default, transformers downloads GPU code at no pinned revision, and runs it in place of some layers.
            model = AutoModelForCausalLM.from_pretrained(found.id, **options, **source, use_kernels=False)
            tokenizer = without_untrained_tags(tokenizer, model)
            adapter = _attach_adapter(model, found, config, training)
    except (OSError, ValueError, RuntimeError, SafetensorError, httpx2.HTTPError) as error:
        raise unloadable(name, error) from error
    # Always in training mode: in eval mode bitsandbytes repacks NF4 weights on some CPUs, into a form with no backward.
    model.train()
    _remove_noise(model)
    ends = model.generation_config.eos_token_id
    chat = ChatFormat(tokenizer, [ends] if isinstance(ends, int) else ends or ())
    _check_fast_path(name, model, chat)
    resolved = ResolvedModel(
        id=found.id,
        revision=found.revision,
        adapter=name if found.adapter else None,
        quantize=config.model.quantize,
        dtype=config.model.dtype,
        device=hardware.name,
        reason="named in model.id" if config.model.id else "the first default model that loads",
        rejected=rejected,
    )
    return LocalModel(model, adapter, tokenizer, chat, resolved, plan)


def load_options(config: Config, hardware: Hardware) -> dict[str, Any]:
    """The precision, quantisation and device, as `from_pretrained` takes them."""
    dtype = getattr(torch, config.model.dtype)
    options = {"dtype": dtype, "device_map": {"": hardware.device}}
    if config.model.quantize == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    return options


def _steady_rope(model_config: Any, config: Config) -> dict[str, Any]:
    """Phi-3 switches its rotary frequencies by the longest position in a pass, which would spoil every cached key.

    So if episodes can reach that length, the long frequencies are used throughout.
    """
    rope = getattr(model_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and config.env.max_episode_tokens > rope["original_max_position_embeddings"]:
        return {"rope_parameters": rope | {"short_factor": rope["long_factor"]}}
    return {}


def _remove_noise(model: Any) -> None:
    """Dropout and a router's jitter would make a token's probability differ between sampling and training."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif any(name.endswith("jitter_noise") for name in vars(module)):  # a hook outlasts `train()`
            module.register_forward_pre_hook(lambda router, _: setattr(router, "training", False))


def _attach_adapter(model: Any, found: Located, config: Config, training: bool) -> Any:
    """peft keeps the adapter in float32, whatever the model's precision."""
    if found.adapter:
        return PeftModel.from_pretrained(model, found.adapter, is_trainable=training)
    if not training:
        return None
    torch.manual_seed(config.train.seed)
    rank = config.model.lora_rank
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=_lora_targets(found.id, model), task_type="CAUSAL_LM")
    return get_peft_model(model, lora, revision=found.revision)


def _lora_targets(name: str, model: Any) -> list[str]:
    """What this architecture calls its projections. Llama has seven, and Phi-3 fuses them into four.

    A mixture of experts keeps its experts and its routers frozen: they are not plain linear layers.
    """
    head = model.get_output_embeddings()
    layers = {
        path.rpartition(".")[2]: module
        for path, module in model.named_modules()
        if module is not head
        and not isinstance(module, torch.nn.Embedding)
        and any(weight.dim() > 1 for weight in module.parameters(recurse=False))
    }
    targets = {kind for kind, module in layers.items() if isinstance(module, torch.nn.Linear)}
    if targets != layers.keys():
        targets = {kind for kind in targets if kind.endswith("_proj")}  # some routers are linear layers
        if _peft_means_experts(model):
            targets -= _MLP_PROJECTIONS
    if not targets:
        raise DarlError(f"{name} has no projections that an adapter can train. Choose another model.id.")
    log.info("LoRA trains the projections %s.", ", ".join(sorted(targets)))
    if frozen := sorted(layers.keys() - targets):
        log.warning("The layers of %s named %s get no LoRA, and stay as they are.", name, ", ".join(frozen))
    return sorted(targets)


def _peft_means_experts(model: Any) -> bool:
    """Whether peft takes an MLP's names for this model's stacked experts, whose adapters we cannot run."""
    lora = LoraConfig(target_modules=list(_MLP_PROJECTIONS))
    convert_peft_config_for_transformers(lora, model, None)
    return bool(lora.target_parameters)


@torch.no_grad()
def _check_fast_path(name: str, model: Any, chat: ChatFormat) -> None:
    """Refuse an architecture that our cache would run wrongly, such as one with recurrent layers.

    It also runs each kind of kernel that a rollout uses, so that one which this device lacks fails now.
    """
    unsupported = DarlError(f"{name} is not a plain attention decoder, so it cannot be run. Choose another model.id.")
    if set(getattr(model.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise unsupported
    ids = chat.encode("def add(a, b):\n    return a + b\n\n\nassert add(1, 2) == 3\n")
    half = len(ids) // 2
    try:
        with memory_errors():
            plain = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0, half:].float()
            cached = cached_logits(model, ids, half)
    except (TypeError, AttributeError, RuntimeError) as error:
        raise DarlError(
            f"{name} cannot be run on {model.device}: {first_line(error)}. Check that it is a plain attention decoder, "
            "and that this build of torch suits the device."
        ) from error
    if not plain.isfinite().all():
        raise DarlError(f"{name} overflows in {model.dtype}. Choose another model.id, or set model.dtype=float32.")
    if not (cached.softmax(-1) - plain.softmax(-1)).abs().sum(-1).mean() / 2 < 0.1:
        raise unsupported
