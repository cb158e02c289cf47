"""`/v1/completions`."""

from functools import partial
from typing import Any

from autodeploy import CompletionOutput, RequestError, RequestOutput
from autodeploy.server.answer import Answer, Choice
from autodeploy.server.logprobs import TextLogprobs
from autodeploy.server.protocol import CompletionBody
from autodeploy.server.service import Service

MAX_ECHOED = 1 << 21  # prompt tokens and their alternatives, over all the choices of one answer


class TextChoice(Choice):
    def __init__(self, logprobs: TextLogprobs | None) -> None:
        self._logprobs = logprobs
        self._texts: list[str] = []
        self._finish_reason: str | None = None

    def echo(self, text: str, result: RequestOutput) -> None:
        self._texts.append(text)
        if self._logprobs is not None:
            self._logprobs.add(result.prompt_token_ids, result.prompt_logprobs or [], text)

    def add(self, piece: CompletionOutput) -> None:
        self._texts.append(piece.text)
        self._finish_reason = piece.finish_reason
        if self._logprobs is not None:
            self._logprobs.add(piece.token_ids, piece.logprobs or [])

    def take(self) -> dict[str, Any]:
        text, self._texts = "".join(self._texts), []
        logprobs = self._logprobs and self._logprobs.take()
        return {"text": text, "logprobs": logprobs, "finish_reason": self._finish_reason}


class TextAnswer(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    choices: list[TextChoice]

    def __init__(self, service: Service, body: CompletionBody) -> None:
        self._llm, self._body, prompts = service.llm, body, body.prompts
        service.check_size(len(prompts), body.n)
        self.slow_to_begin = body.echo
        self._only_echoes = body.echo and body.max_tokens == 0  # the engine always makes a token
        params = body.sampling_params(
            max_tokens=1 if self._only_echoes else body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        generation = service.llm.prepare(prompts, params, body.add_special_tokens)
        echoed = generation.prompt_tokens * body.n * (1 + (body.logprobs or 0))
        if body.echo and echoed > MAX_ECHOED:
            raise RequestError(f"echo would return {echoed} tokens and logprobs, over {MAX_ECHOED}")
        columns = partial(TextLogprobs, service.speller, body.skip_special_tokens)
        choices = [
            TextChoice(None if body.logprobs is None else columns())
            for _ in range(generation.unfinished)
        ]
        super().__init__(service.settings.name, body, generation, choices)

    def begin(self) -> None:
        if not self._body.echo:
            return
        for at, result in enumerate(self.generation.results()):
            text = result.prompt or ""
            if not text and self._llm.tokenizer is not None:
                text = self._llm.detokenize(result.prompt_token_ids, self._body.skip_special_tokens)
            for choice in self.choices[at * self._body.n : (at + 1) * self._body.n]:
                choice.echo(text, result)

    def add(self, number: int, piece: CompletionOutput) -> None:
        if self._only_echoes:
            piece = CompletionOutput(piece.index, finish_reason="length")
        super().add(number, piece)
