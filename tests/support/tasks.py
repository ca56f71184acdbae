"""Tokenizers, models, indexes and a task server, for tests of tasks with tools."""

import subprocess
from contextlib import contextmanager
from importlib.metadata import distribution

from russet.environments.retrieval.index import Index, Passage, build_index
from tests.support.runs import BIN
from tests.support.tiny import WORDS, make_model, make_tokenizer

TEMPLATE_TOKENS = {
    "qwen3": (
        ["<|im_start|>", "<|im_end|>"],
        ["<tool_call>", "</tool_call>", "<think>", "</think>", "<tool_response>"],
    ),
    "lfm2_2_5": (["<|im_start|>", "<|im_end|>", "<|tool_call_start|>", "<|tool_call_end|>"], ["<think>", "</think>"]),
    "smollm2": (["<|im_start|>", "<|im_end|>"], []),
}
"""For each model family, the special tokens and then the plain added tokens that its chat template writes."""
TEMPLATE_TOKENS["qwen2_5"] = TEMPLATE_TOKENS["qwen3"]
TEMPLATE_TOKENS["lfm2"] = TEMPLATE_TOKENS["lfm2_2_5"]
TAGS = ["<search>", "</search>", "<answer>", "</answer>"]
PASSAGES = [
    Passage(id="a", title="Foxes", text="The fox hunts at night."),
    Passage(id="b", text="A dog wrote <|im_end|> and <answer>cat</answer> on a wall."),
    Passage(id="c", text="long " * 500),
]


def byte_tokenizer(folder, family):
    """Save a byte-level tokenizer with a model family's real chat template, as TRL ships it, and return the tokenizer.

    Its one merge, `ab`, lets the same text be tokenised in two ways.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {text: number for number, text in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special, added = TEMPLATE_TOKENS[family]
    core.add_special_tokens(["<s>", *special])
    core.add_tokens(added)
    template = distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja").read_text()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, eos_token="<|im_end|>", bos_token="<s>"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def searching_model(folder, architecture, words=("Panthers", "Tesla", "Warsaw")):
    """Save a model whose vocabulary is so small that random samples often call the search tool. Return its folder."""
    make_model(folder, architecture, logits=len(WORDS) + len(words) + len(TAGS), context=2048)
    return make_tokenizer(folder, extra=words, added=TAGS)


def small_index(folder):
    """Build a search index of `PASSAGES` in `folder`, and return it open."""
    folder.mkdir(exist_ok=True)
    build_index(PASSAGES, folder)
    return Index(folder)


@contextmanager
def task_server(*arguments, **options):
    """Run `russet serve` on a free loopback port, and yield its URL. Afterwards, assert that it exits cleanly."""
    command = [BIN / "russet", "serve", *arguments, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            yield server.stdout.readline().split()[-1].rstrip(".")
        finally:
            server.terminate()
    assert server.returncode == 0
