import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from deepagents_rl.config import Config, with_values
from deepagents_rl.model.hardware import find_hardware
from deepagents_rl.model.load import load_model
from deepagents_rl.runs.layout import RunLayout
from tests.report.commands import call
from tests.tiny_model import CHAT_TEMPLATE, make_tiny_model

IDS = torch.arange(5, 60)[None]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("base"), "qwen2", tie_word_embeddings=True)


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS.to(model.device)).logits.float().cpu()


def trained(base, folder, quantize, dtype="float32"):
    """Save a run whose adapter matters, and give its logits as training saw them."""
    hardware, layout = find_hardware(), RunLayout(folder)
    config = with_values(Config(), {"model.id": str(base), "model.quantize": quantize, "model.dtype": dtype})
    local = load_model(hardware.settle(config), hardware, training=True)
    local.save_adapter(layout.checkpoint(0))
    for weight in local.trainable().values():
        torch.nn.init.normal_(weight, std=0.05)
    local.save_adapter(layout.adapter)
    layout.resolved_model.write_text(local.resolved.to_json())
    return logits(local.model)


@pytest.mark.parametrize(
    ("quantize", "dtype", "tolerance"), [("none", "float32", 1e-3), ("nf4", "float32", 1e-3), ("nf4", "float16", 0.1)]
)
def test_the_merged_model_stands_alone_and_matches(quantize, dtype, tolerance, base, tmp_path):
    expected = trained(base, tmp_path, quantize, dtype)
    done = call("export", tmp_path, "--format", "merged")
    assert done.status == 0, done.err
    out = tmp_path / "export" / "merged"
    merged = AutoModelForCausalLM.from_pretrained(out)
    assert (logits(merged) - expected).abs().max() < tolerance
    assert "quantization_config" not in (out / "config.json").read_text() and not list(out.glob("adapter*"))
    assert AutoTokenizer.from_pretrained(out).chat_template == CHAT_TEMPLATE

    original = AutoModelForCausalLM.from_pretrained(base)
    assert (logits(original) - expected).abs().max() > 1
    naive = logits(PeftModel.from_pretrained(original, tmp_path / "adapter"))
    assert ((naive - expected).abs().max() > 1) == (quantize == "nf4")


def test_a_checkpoint_can_be_named_and_nothing_is_overwritten(base, tmp_path):
    trained(base, tmp_path, "none")
    out = tmp_path / "model"
    assert call("export", f"{tmp_path}@0", "--format", "merged", "--out", out).status == 0
    assert torch.allclose(*(logits(AutoModelForCausalLM.from_pretrained(path)) for path in (out, base)))
    for source, words in ((tmp_path, "already there"), (f"{tmp_path}@3", "at steps 0"), (base, "holds no adapter")):
        done = call("export", source, "--format", "merged", "--out", out)
        assert done.status == 2 and words in done.err
