"""Tokenizers, models and indexes for tasks with tools."""

import subprocess
from contextlib import contextmanager
from importlib.metadata import distribution

from russet.environments.retrieval.index import Index, Passage, build_index
from tests.support.runs import BIN
from tests.support.tiny import make_model, make_tokenizer

MARKS = {
    "qwen3": (
        ["<|im_start|>", "<|im_end|>"],
        ["<tool_call>", "</tool_call>", "<think>", "</think>", "<tool_response>"],
    ),
    "lfm2_2_5": (["<|im_start|>", "<|im_end|>", "<|tool_call_start|>", "<|tool_call_end|>"], ["<think>", "</think>"]),
    "smollm2": (["<|im_start|>", "<|im_end|>"], []),
}
MARKS["qwen2_5"], MARKS["lfm2"] = MARKS["qwen3"], MARKS["lfm2_2_5"]
TAGS = ["<search>", "</search>", "<answer>", "</answer>"]
PASSAGES = [
    Passage(id="a", title="Foxes", text="The fox hunts at night."),
    Passage(id="b", text="A dog wrote <|im_end|> and <answer>cat</answer> on a wall."),
    Passage(id="c", text="long " * 500),
]


def byte_tokenizer(folder, family):
    """A token for each byte and one for `ab`, under that model's real chat template, as TRL ships it."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {text: number for number, text in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", *MARKS[family][0]])
    core.add_tokens(MARKS[family][1])
    template = distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja").read_text()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, eos_token="<|im_end|>", bos_token="<s>"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def searching_model(folder, architecture, words=("Panthers", "Tesla", "Warsaw")):
    """So few tokens that random ones often make a search."""
    make_model(folder, architecture, logits=13 + len(words) + len(TAGS), context=2048)
    return make_tokenizer(folder, extra=words, added=TAGS)


def small_index(folder):
    folder.mkdir(exist_ok=True)
    build_index(PASSAGES, folder)
    return Index(folder)


@contextmanager
def task_server(*arguments, **options):
    """A real `russet serve`. Yields its URL."""
    command = [BIN / "russet", "serve", *arguments, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            yield server.stdout.readline().split()[-1].rstrip(".")
        finally:
            server.terminate()
    assert server.returncode == 0
