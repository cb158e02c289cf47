"""An answer as it grows, whole or in chunks. Its endpoint decides the shape of a choice."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from autodeploy import CompletionOutput
from autodeploy.llm import Generation
from autodeploy.server.protocol import GenerationBody


class Choice(ABC):
    """Collects one completion's pieces until they are taken."""

    @abstractmethod
    def add(self, piece: CompletionOutput) -> None: ...

    @abstractmethod
    def take(self) -> dict[str, Any]:
        """What has been added, as a member of `choices`, without its index."""

    def take_chunks(self) -> list[dict[str, Any]]:
        """The same for a stream: what has been added since the last time."""
        return [self.take()]


class Answer:
    id_prefix: str
    whole_object: str
    chunk_object: str
    slow_to_begin = False

    def __init__(
        self, name: str, body: GenerationBody, generation: Generation, choices: Sequence[Choice]
    ) -> None:
        self.generation, self.choices, self.streams = generation, choices, body.stream
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self.completion_tokens = 0
        self._options = body.stream_options
        self._head = {
            "id": self.id,
            "object": self.chunk_object if self.streams else self.whole_object,
            "created": int(time.time()),
            "model": name,
        }

    def begin(self) -> None:
        """Called before the first piece is added, once the prompts' logprobs are known."""

    def add(self, number: int, piece: CompletionOutput) -> None:
        self.completion_tokens += len(piece.token_ids)
        self.choices[number].add(piece)

    def chunks(self, number: int) -> list[dict[str, Any]]:
        head = self._head
        if self._options.include_usage:
            head = head | {"usage": self._usage() if self._options.continuous_usage_stats else None}
        parts = self.choices[number].take_chunks()
        return [head | {"choices": [{"index": number} | part]} for part in parts]

    def closing_chunks(self) -> list[dict[str, Any]]:
        return [self._with_totals([])] if self._options.include_usage else []

    def whole(self) -> dict[str, Any]:
        return self._with_totals([{"index": n} | c.take() for n, c in enumerate(self.choices)])

    def _usage(self) -> dict[str, Any]:
        prompt, completion = self.generation.prompt_tokens, self.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }

    def _with_totals(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        cached = sum(result.num_cached_tokens for result in self.generation.results())
        usage = self._usage() | {"prompt_tokens_details": {"cached_tokens": cached}}
        return self._head | {"choices": choices, "usage": usage}
