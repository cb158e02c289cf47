"""The engine's uses of a tokenizer, which a model need not have."""

from collections.abc import Mapping, Sequence
from typing import Any

from autodeploy.errors import RequestError

Conversation = Sequence[Mapping[str, Any]]


class Text:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # The Rust tokenizer's own `decode` is several times faster than transformers' wrapper.
        self._decoder = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._size = 0 if tokenizer is None else len(tokenizer)  # a model's may be padded beyond
        self._spellings: dict[int, str] = {}

    def require(self, purpose: str) -> Any:
        if self.tokenizer is None:
            raise RequestError(f"{purpose} needs a tokenizer, and this model has none")
        return self.tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokenizer = self.require("a text prompt")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode: {error}") from None
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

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

    def decode_all(self, tokens: list[int]) -> str:
        return self.decode(tokens, skip_special_tokens=False)

    def spell(self, token: int) -> str | None:
        if self.tokenizer is not None and token not in self._spellings:
            self._spellings[token] = self.decode_all([token])
        return self._spellings.get(token)


def _is_message(message: object) -> bool:
    keys = message.keys() if isinstance(message, Mapping) else set()
    return "role" in keys and ("content" in keys or "tool_calls" in keys)
