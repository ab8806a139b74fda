"""Models in Qwen's shapes with random weights, for trying a machine that has no network."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config, Qwen3Config


def model_shape(kind: Any, layers: int, hidden: int, inner: int, heads: int, key_heads: int, **more: int) -> Any:
    return kind(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        tie_word_embeddings=True,
        **{"vocab_size": 151936, "max_position_embeddings": 32768} | more,
    )


SHAPES = {
    "Qwen/Qwen2.5-Coder-0.5B-Instruct": model_shape(Qwen2Config, 24, 896, 4864, 14, 2),
    "Qwen/Qwen2.5-Coder-1.5B-Instruct": model_shape(Qwen2Config, 28, 1536, 8960, 12, 2),
    "Qwen/Qwen3-1.7B": model_shape(Qwen3Config, 28, 2048, 6144, 16, 8, head_dim=128, max_position_embeddings=40960),
    "Qwen/Qwen3-4B-Instruct-2507": model_shape(
        Qwen3Config, 36, 2560, 9728, 32, 8, head_dim=128, max_position_embeddings=2**18
    ),
}
SHAPES["ricdomolm/mini-coder-1.7b"] = SHAPES["Qwen/Qwen3-1.7B"]
SHAPES["ricdomolm/mini-coder-4b"] = SHAPES["Qwen/Qwen3-4B-Instruct-2507"]
SMALL_SHAPE = model_shape(Qwen2Config, 2, 64, 128, 4, 2, vocab_size=512, max_position_embeddings=512)

_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@torch.no_grad()
def write_random_model(shape: Any, folder: Path, device: torch.device) -> None:
    """Save a model, and a tokenizer that has one token for each byte.

    Each matrix keeps the scale of its input. With the usual smaller weights, a token's context would hardly matter,
    and wrong attention would give nearly the right answer.
    """
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(shape, dtype=torch.float16)
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.normal_(std=weight.shape[1] ** -0.5)
    model.save_pretrained(folder)

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(letters)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bytewise.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=_CHAT_TEMPLATE
    ).save_pretrained(folder)
