"""Logprobs in OpenAI's two shapes."""

import codecs
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from autodeploy import LLM, RequestError
from autodeploy.outputs import Logprobs

LOWEST = -9999.0  # JSON has no infinity


class Spelling(NamedTuple):
    text: str
    raw: bytes
    special: bool


class Speller:
    """Names tokens. One that is not whole characters is named by its bytes, as OpenAI does."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        added = getattr(llm.tokenizer, "added_tokens_decoder", {})
        self._special = {token for token, entry in added.items() if entry.special}
        self.spell = cache(self._spell)
        self._bytes: Callable[[int], bytes] = llm.token_bytes
        try:
            self._bytes(0)  # reading the vocabulary holds the GIL, so do it before serving
        except RequestError:  # llguidance cannot read this tokenizer
            self._bytes = lambda token: llm.detokenize([token]).encode()

    def _spell(self, token: int) -> Spelling:
        if self._llm.tokenizer is None:
            return Spelling(f"token_id:{token}", b"", False)
        raw = self._bytes(token)
        try:
            text = raw.decode()
        except UnicodeDecodeError:
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
        return Spelling(text, raw, token in self._special)


def chat_logprobs(
    speller: Speller, tokens: list[int], positions: list[Logprobs], alternatives: int
) -> list[dict[str, Any]]:
    def entry(token: int, position: Logprobs) -> dict[str, Any]:
        text, raw, _ = speller.spell(token)
        return {"token": text, "logprob": _value(position, token), "bytes": list(raw)}

    return [
        entry(token, position)
        | {"top_logprobs": [entry(other, position) for other in _ranked(position)[:alternatives]]}
        for token, position in zip(tokens, positions, strict=True)
    ]


class TextLogprobs:
    """The columns of one choice of `/v1/completions`."""

    def __init__(self, speller: Speller, skips_special: bool) -> None:
        self._speller, self._skips_special = speller, skips_special
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []
        self._offset = 0  # in the choice's text

    def add(
        self, tokens: list[int], positions: Sequence[Logprobs | None], prompt: str | None = None
    ) -> None:
        """`prompt` is the tokens' text, if echoed. It may lack a BOS or a space that they add."""
        for token, position in zip(tokens, positions, strict=True):
            text, raw, special = self._speller.spell(token)
            if position is None:
                self._rows.append((text, None, None, self._offset))
            else:
                top: dict[str, float] = {}
                for other in _ranked(position):  # of two tokens spelled alike, the likelier stays
                    top.setdefault(self._speller.spell(other).text, _value(position, other))
                self._rows.append((text, _value(position, token), top, self._offset))
            written = self._decoder.decode(raw)
            if prompt is None:
                written = "" if special and self._skips_special else written
            elif not prompt.startswith(written, self._offset):
                written = "" if special else written.removeprefix(" ")
            self._offset += len(written)
        if prompt is not None:
            self._offset = len(prompt)

    def take(self) -> dict[str, Any]:
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        rows, self._rows = self._rows, []
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}


def _ranked(position: Logprobs) -> list[int]:
    return sorted(position, key=lambda token: -position[token].logprob)


def _value(position: Logprobs, token: int) -> float:
    return max(position[token].logprob, LOWEST)
