"""Tokens to text, one at a time, with stop strings. Whole and streamed answers both use it."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]
Spell = Callable[[int], str]

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
MAX_CONTEXT = 8
MAX_HELD = 32  # tokens; each new one decodes them all again, in the engine's thread


class Detokenizer:
    """A token's text depends on those before it, so each is decoded after a short context."""

    def __init__(self, decode: Decode, prompt: Sequence[int], alone: Spell | None = None) -> None:
        """`alone` is for tokenizers in which a token of whole characters needs no context."""
        self._decode, self._alone = decode, alone
        self._context: list[int] = []
        self._context_text = ""
        self._held: list[int] = []  # tokens that end in part of a character
        for size in range(1, MAX_CONTEXT + 1):
            text = decode(list(prompt[-size:]))
            if text and INCOMPLETE not in text:
                self._context, self._context_text = list(prompt[-size:]), text
                break

    def push(self, token: int) -> str:
        if self._alone and not self._held and INCOMPLETE not in (text := self._alone(token)):
            return text
        self._held.append(token)
        text = self.held_text()
        if text.endswith(INCOMPLETE):
            if len(self._held) < MAX_HELD:
                return ""
            # Only the last character can still change, and the last few tokens have its bytes.
            self._context, self._held = [], self._held[-MAX_CONTEXT:]
            self._context_text = self._decode(self._held).removesuffix(INCOMPLETE)
            return text.removesuffix(INCOMPLETE)
        if text:
            self._context, self._context_text = self._held, self._decode(self._held)
        self._held = []
        return text

    def held_text(self) -> str:
        """The text of the held tokens, with U+FFFD for a character that is cut short."""
        text = self._decode(self._context + self._held)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(self._held)  # one bad byte spoils a run of byte tokens, context and all


class StopStrings:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""

    def push(self, new: str, armed: bool) -> tuple[str, str | None]:
        """Return the text that is safe to show, and the stop string if `new` completes one."""
        text = self.held + new
        found = [
            (at + len(stop), at, stop)
            for stop in (self._stops if armed else ())
            if (at := text.find(stop, max(0, len(self.held) - len(stop) + 1))) >= 0
        ]
        if found:
            _, at, stop = min(found)
            self.held = ""
            return text[:at], stop
        safe = next(
            at
            for at in range(len(text) + 1)
            if any(stop.startswith(text[at:]) for stop in self._stops)
        )
        self.held = text[safe:]
        return text[:safe], None
