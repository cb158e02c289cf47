"""JSON-schema output: llguidance says which tokens may come next."""

import json
from array import array
from typing import TYPE_CHECKING, Any

from autodeploy.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_SCHEMA_CHARACTERS = 1 << 17

# One line of JSON. Where any whitespace is allowed, a model can write it until `max_tokens`.
LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


class Grammar:
    """One completion's place in a schema. It follows the tokens, so preemption leaves it right."""

    def __init__(self, matcher: "LLMatcher", position: int) -> None:
        self._matcher, self._position = matcher.deep_copy(), position

    def allowed(self, tokens: "array[int]", in_flight: list[int]) -> bytes:
        """A bit for each token that may follow these. After a failure, none is set."""
        new = tokens[self._position :].tolist() + in_flight
        self._matcher.consume_tokens(new)
        self._position += len(new)
        bits = self._matcher.compute_bitmask()
        return bytes(len(bits)) if self._matcher.is_error() else bits

    @property
    def failure(self) -> str | None:
        return _failure(self._matcher)


def read_vocabulary(tokenizer: Any, size: int, eos_ids: list[int]) -> "LLTokenizer":
    """Every token's bytes. It takes up to a second."""
    try:
        from llguidance.hf import from_tokenizer
    except ImportError:
        raise RequestError("`json_schema` needs llguidance; install the `serve` extra") from None
    try:
        return from_tokenizer(tokenizer, max(size, len(tokenizer)), eos_ids or None)
    except ValueError as error:
        raise RequestError(f"llguidance cannot read this model's tokenizer: {error}") from None


def compile_schema(schema: dict[str, Any], vocabulary: "LLTokenizer") -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    try:
        text = json.dumps(schema, separators=(",", ":"), allow_nan=False)
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise ValueError(f"it has {len(text)} characters, over {MAX_SCHEMA_CHARACTERS}")
        grammar = LLMatcher.grammar_from_json_schema(text, defaults=LAYOUT)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the JSON schema cannot be used: {error}") from None
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # a schema that nothing satisfies fails only here
    if failure := _failure(matcher):
        raise RequestError(failure)
    return matcher


def _failure(matcher: "LLMatcher") -> str | None:
    cause = matcher.get_error().partition("\n")[0]
    return f"the JSON schema cannot be used: {cause}" if cause else None
