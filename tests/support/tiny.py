"""Tiny models with random weights, and prompts that they can learn."""

import random

import orjson

ANIMALS = ["cat", "dog", "fox"]
OBJECTS = ["bed", "cup", "pen"]
WORDS = ["<unk>", "<s>", "</s>", *ANIMALS, *OBJECTS, "animal", ":", ",", "?"]
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message['content'] }} {% endfor %}"


def make_tokenizer(folder, template=TEMPLATE, extra=(), added=()):
    """Save a word-level tokenizer in `folder`, and return the folder. Like Llama's, it prepends a BOS by itself.

    `extra` words join the vocabulary, and `added` ones become added tokens, which match anywhere in the text.
    """
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = [*WORDS, *extra]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.add_tokens(list(added))
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special).save_pretrained(folder)
    return folder


def make_model(folder, architecture, logits=13, tied=True, spread=0.1, rope="default", context=1024, width=32):
    """Save a two-layer model with seeded random weights and its tokenizer in `folder`, and return the folder.

    `logits` is the vocabulary size, and `spread` is the weights' standard deviation. The weights are float32 values
    that bfloat16 holds exactly, so publishing them loses nothing.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    options = {
        "qwen3": {"head_dim": 16},
        "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
        "lfm2_moe": {
            "layer_types": ["conv", "full_attention"],
            "num_dense_layers": 1,
            "num_experts": 11,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": width,
        },
    }.get(architecture, {})
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    config = AutoConfig.for_model(
        architecture,
        vocab_size=logits,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=context,
        rope_parameters={"rope_type": rope, "rope_theta": 500.0} | (scaling if rope == "llama3" else {}),
        tie_word_embeddings=tied,
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=None,
        **options,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    expert_biases = [(name, buffer) for name, buffer in model.named_buffers() if "expert" in name]
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *expert_biases]:
            mean = 1 if "norm" in name else 0
            tensor.copy_((torch.randn_like(tensor) * spread + mean).bfloat16())
    model.save_pretrained(folder)
    return make_tokenizer(folder)


def prompts(count, seed=0):
    """Return `count` rows, each asking which of two words is the animal."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        animal = rng.choice(ANIMALS)
        words = [animal, rng.choice(OBJECTS)]
        rng.shuffle(words)
        rows.append({"prompt": f"animal: {', '.join(words)}?", "answer": animal})
    return rows


def write_rows(path, rows):
    """Write rows as JSON lines, and return the path."""
    path.write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))
    return path


def reference_logprobs(folder, prompt, tokens, temperature=1.0, vocabulary=None):
    """Return the log-probability of each of `tokens` after `prompt`, from transformers' own float32 forward pass.

    `vocabulary` leaves the logits from that id up out of the softmax.
    """
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1, :vocabulary]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), list(tokens)].numpy()
