"""One completion's output as it grows: text, logprobs, and when to stop."""

from collections.abc import Callable

from autodeploy.errors import AutoDeployError
from autodeploy.outputs import CompletionOutput, Logprob, Logprobs
from autodeploy.runtime.detokenizer import Detokenizer, StopStrings
from autodeploy.runtime.sampler import Scores
from autodeploy.runtime.sequence import Sequence
from autodeploy.runtime.text import Text
from autodeploy.sampling_params import SamplingParams

Event = CompletionOutput | AutoDeployError


def is_last(event: Event) -> bool:
    return isinstance(event, AutoDeployError) or event.finish_reason is not None


class Completion:
    """Once submitted, the engine's thread owns it until its last event has been delivered."""

    deliver: Callable[[Event], object]  # set before submitting; it must not block

    def __init__(
        self, index: int, sequence: Sequence, text: Text, params: SamplingParams, streams: bool
    ) -> None:
        self.sequence = sequence
        self.prompt_logprobs: list[Logprobs | None] = [None]
        self._text, self._streams = text, streams
        self._detokenizer = None
        if text.tokenizer is not None:
            self._detokenizer = text.detokenizer(sequence.tokens, params.skip_special_tokens)
        self._stop_strings = StopStrings(params.stop) if params.stop else None
        self.output = self._blank(index)  # what has not been delivered yet, or the last piece
        self._pieces: list[str] = []

    def add_prompt_scores(self, scores: Scores, rows: range) -> None:
        size = self.sequence.sampling.prompt_logprobs or 0
        self.prompt_logprobs += [self._logprobs(scores, row, size) for row in rows]

    def add_token(self, token: int, scores: Scores | None, row: int) -> bool:
        """Record the next token, and return whether it is the last."""
        sequence, sampling, output = self.sequence, self.sequence.sampling, self.output
        sequence.tokens.append(token)
        output.token_ids.append(token)
        if output.logprobs is not None and scores is not None:
            output.logprobs.append(self._logprobs(scores, row, sampling.logprobs or 0))
        if token in sampling.stop_ids:
            output.finish_reason, output.stop_reason = "stop", token
        elif len(sequence.tokens) == sequence.max_length:
            output.finish_reason = "length"
        if self._detokenizer is not None:
            self._pieces.append(self._new_text(self._detokenizer, token))
        return output.finish_reason is not None

    def flush(self) -> None:
        """Deliver what is new, if this is a stream or the end."""
        output = self.output
        if output.finish_reason is None:
            if not self._streams:
                return
            self.output = self._blank(output.index)
        output.text, self._pieces = "".join(self._pieces), []
        self.deliver(output)

    def _new_text(self, detokenizer: Detokenizer, token: int) -> str:
        sequence, output = self.sequence, self.output
        text = "" if output.finish_reason == "stop" else detokenizer.push(token)
        if output.finish_reason is not None:
            text += detokenizer.held_text()
        if self._stop_strings is None:
            return text
        armed = len(sequence.tokens) - sequence.prompt_length >= sequence.sampling.min_tokens
        text, stop = self._stop_strings.push(text, armed)
        if stop is not None:
            output.finish_reason, output.stop_reason = "stop", stop
        return text if output.finish_reason is None else text + self._stop_strings.held

    def _blank(self, index: int) -> CompletionOutput:
        logprobs: list[Logprobs] | None = None if self.sequence.sampling.logprobs is None else []
        return CompletionOutput(index, "", [], logprobs)

    def _logprobs(self, scores: Scores, row: int, size: int) -> Logprobs:
        tokens = scores.tokens[row, : size + 1].tolist()
        values = scores.logprobs[row, : size + 1].tolist()
        found = map(Logprob, values, range(size + 1), map(self._text.spell, tokens))
        entries = dict(zip(tokens, found, strict=True))
        entries[tokens[0]].rank = scores.ranks.item(row)
        return entries
