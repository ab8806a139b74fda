"""A tokenizer's control tokens: which they are, and which of them the model has never learnt."""

import json
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

log = logging.getLogger(__name__)

MODEL_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
"""The tags that our prompts ask the model to write."""

_BRACKETED = re.compile(r"<.+>|\[.+\]")
_SAME_ROW = 0.05
"""Embedding rows that differ by less than this share of a usual row's length cannot be told apart by the model."""


def control_tokens(tokenizer: Any) -> dict[str, int]:
    """The added tokens that are markup, with their ids. Qwen's `<tool_call>` is one, though it is not marked special.

    Added tokens also include ordinary words, such as runs of spaces, and Gemma's `<table>`.
    """
    backend, template = tokenizer.backend_tokenizer, str(tokenizer.chat_template)

    def is_tag(text: str) -> bool:
        return bool(_BRACKETED.fullmatch(text)) and (text in template or backend.model.token_to_id(text) is None)

    added = backend.get_added_tokens_decoder()
    return {token.content: id_ for id_, token in added.items() if token.special or is_tag(token.content)}


def without_untrained_tags(tokenizer: Any, model: Any) -> Any:
    """A tokenizer that spells out, in ordinary tokens, each tag whose own token the model cannot read or write.

    Qwen2.5-Coder's `<tool_call>` is such a tag. An adapter cannot teach that token, as the embeddings stay frozen.
    """
    untrained = _untrained_tags(tokenizer, model)
    if not untrained:
        return tokenizer
    log.info("The model has not learnt the tokens %s, so these tags are spelt out.", ", ".join(untrained))
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for path in Path(folder).glob("*.json"):
            text = path.read_text(encoding="utf-8")
            for tag, id_ in untrained.items():  # renamed, since removing one would change the ids after it
                text = text.replace(json.dumps(tag, ensure_ascii=False), f'"<|untrained_{id_}|>"')
            path.write_text(text, encoding="utf-8")
        changed = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    changed.name_or_path = tokenizer.name_or_path
    return changed


def _untrained_tags(tokenizer: Any, model: Any) -> dict[str, int]:
    added, template = tokenizer.backend_tokenizer.get_added_tokens_decoder(), str(tokenizer.chat_template)
    inputs, outputs = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    rare = sorted({*(id_ for id_ in added if id_ < len(inputs)), *range(len(tokenizer), len(inputs))})
    untrained = {}
    for tag, id_ in control_tokens(tokenizer).items():
        written = tag in MODEL_TAGS
        if written or (tag in template and not added[id_].special):
            matrices = (inputs, outputs) if written else (inputs,)
            if id_ >= len(inputs) or any(_is_blank(matrix, id_, rare) for matrix in matrices):
                untrained[tag] = id_
    return untrained


@torch.no_grad()
def _is_blank(embeddings: Tensor, id_: int, rare: list[int]) -> bool:
    """Whether a token's row is zero, or the same as that of another added token or of the padding."""
    usual = embeddings[:: max(len(embeddings) // 1000, 1)].float().norm(dim=1).median()
    row, others = embeddings[id_].float(), embeddings[[other for other in rare if other != id_]].float()
    distances = torch.cat([others - row, row[None]]).norm(dim=1)
    return bool(distances.min() < _SAME_ROW * usual)
