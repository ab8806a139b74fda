"""A random model of a few thousand weights, with a byte-level tokenizer, built offline."""

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN_TAGS = ("<tool_call>", "</tool_call>", "<|fim_prefix|>", "<tool_response>", "<think>", "</think>")
WORDS = "the file name path read edit call tool arguments return def and that with this is of to in a for error"


def make_tiny_tokenizer(template=CHAT_TEMPLATE, specials=("<|endoftext|>", "<|im_start|>", "<|im_end|>"), tags=()):
    """`tags` are added tokens that are not marked special."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=list(specials), initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([WORDS], trainer)
    backend.add_tokens(list(tags))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=specials[-1], pad_token=specials[0], chat_template=template
    )


def make_tiny_model(folder, model_type="llama", tokenizer=None, **settings):
    """Save the model and its tokenizer in `folder`, and return the folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = tokenizer or make_tiny_tokenizer()
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 8192,
        "initializer_range": 0.2,  # large enough that a token's context matters
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | settings))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
