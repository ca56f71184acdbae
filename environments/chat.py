"""Chats to token ids, once, and token ids back to text."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from russet.environments.protocol import BadPrompt, Chat
from russet.errors import UserError, brief


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Or it laments a missing torch.
        from transformers import AutoTokenizer  # Slow to import, and most commands do without.

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise UserError(f"The model's tokenizer cannot be loaded: {brief(error)}. Check its files.") from error

    @property
    def size(self) -> int:
        """One more than the highest id that has a token."""
        return int(max(self._tokenizer.get_vocab().values())) + 1

    @property
    def eos_id(self) -> int | None:
        eos: int | None = self._tokenizer.eos_token_id
        return eos

    def encode(self, chat: Chat) -> list[int]:
        """The ids after which the model replies."""
        tokenizer = self._tokenizer
        if tokenizer.chat_template:
            try:
                text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            except TemplateError as error:
                raise BadPrompt(f"the model's chat template refuses it: {brief(error)}") from error
        else:
            text = "\n\n".join(message["content"] for message in chat)
        # A template writes its own special tokens; adding the tokenizer's as well would double the BOS.
        has_bos = tokenizer.chat_template or (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        return list(tokenizer(text, add_special_tokens=not has_bos, verbose=False)["input_ids"])

    def probe(self) -> list[int]:
        """Some ordinary text, on which two implementations of a model can be compared."""
        text = "The dog ran down the road to the river, where a cat sat on a stone and watched the fish swim by."
        return list(self._tokenizer(text)["input_ids"][:20])

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False))
