"""The engine's uses of a tokenizer, which a model need not have."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, groupby
from typing import Any

from tokenizers.decoders import ByteLevel

from autodeploy.errors import RequestError
from autodeploy.runtime.detokenizer import Detokenizer

Conversation = Sequence[Mapping[str, Any]]

# Tokenized together. This bounds the memory, and how long other callers wait for the thread pool.
CHARACTERS_AT_ONCE = 1 << 17


class Text:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # The Rust tokenizer's own `decode` is several times faster than transformers' wrapper.
        self._decoder = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._size = 0 if tokenizer is None else len(tokenizer)  # a model's may be padded beyond
        self._joins_bytes = isinstance(getattr(self._decoder, "decoder", None), ByteLevel)
        self._alone = {skips: cache(partial(self._decode_one, skips)) for skips in (False, True)}
        self.spell: Callable[[int], str | None] = (
            (lambda token: None) if tokenizer is None else self._alone[False]
        )

    def require(self, purpose: str) -> Any:
        if self.tokenizer is None:
            raise RequestError(f"{purpose} needs a tokenizer, and this model has none")
        return self.tokenizer

    def encode(self, texts: list[str], add_special_tokens: bool) -> Iterator[list[int]]:
        """The ids of texts that have passed `check`. A Rust tokenizer takes them in parallel."""
        options = {"add_special_tokens": add_special_tokens, "verbose": False}
        ends = accumulate(map(len, texts))
        for _, some in groupby(texts, lambda _: next(ends) // CHARACTERS_AT_ONCE):
            yield from self.tokenizer(list(some), **options).input_ids

    def check(self, text: str) -> None:
        self.require("a text prompt")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode: {error}") from None

    def render_chat(self, messages: Conversation, **template_arguments: Any) -> str:
        """The text already holds the special tokens, so encode it without adding more."""
        tokenizer = self.require("chat")
        if not tokenizer.chat_template:
            raise RequestError("this model's tokenizer has no chat template; use `generate`")
        if (
            not isinstance(messages, list | tuple)
            or not messages
            or not all(map(_is_message, messages))
        ):
            raise RequestError("a conversation is a list of dicts, each with `role` and `content`")
        options = {"add_generation_prompt": not template_arguments.get("continue_final_message")}
        try:
            return tokenizer.apply_chat_template(
                list(messages), tokenize=False, **options | template_arguments
            )
        except Exception as error:  # templates raise for conversations that they do not accept
            raise RequestError(f"the chat template refused the conversation: {error}") from error

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        known = [token for token in tokens if token < self._size]
        return self._decoder.decode(known, skip_special_tokens=skip_special_tokens)

    def detokenizer(self, prompt: Sequence[int], skip_special_tokens: bool) -> Detokenizer:
        decode = partial(self.decode, skip_special_tokens=skip_special_tokens)
        alone = self._alone[skip_special_tokens] if self._joins_bytes else None
        return Detokenizer(decode, prompt, alone)

    def _decode_one(self, skip_special_tokens: bool, token: int) -> str:
        return self.decode([token], skip_special_tokens)


def _is_message(message: object) -> bool:
    keys = message.keys() if isinstance(message, Mapping) else set()
    return "role" in keys and ("content" in keys or "tool_calls" in keys)
