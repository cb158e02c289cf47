"""The scheduler's view of one completion. It holds no tensors."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from autodeploy.runtime.grammar import Grammar


@dataclass(frozen=True, slots=True)
class Sampling:
    """`SamplingParams` with every default filled in, as the sampler reads them."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class Sequence:
    """Once submitted, only the engine's thread touches it."""

    def __init__(
        self,
        prompt: np.ndarray,
        max_length: int,
        sampling: Sampling,
        grammar: Grammar | None = None,
    ) -> None:
        self.sampling = sampling
        self.prompt_length = len(prompt)
        self.max_length = max_length
        self.tokens = array("q", prompt.astype(np.int64).tobytes())  # those known on the host

        # Owned by the engine. A token in flight has been sampled, but is still on the device.
        self.in_flight = 0
        self.in_flight_row = 0  # of the last step's samples
        self.grammar = grammar

        # Owned by the scheduler.
        self.computed = 0  # tokens whose K and V a launched step has written or will write
        self.pages = array("q")  # for each block of tokens, a page of each block table
        self.passed = 0  # the block whose queries see the earliest pages that it still holds
        self.slot = 0  # where recurrent layers keep its state, while it runs
        self.page_hashes: list[bytes] = []
        self.published = 0  # leading blocks that have been offered for reuse
        self.reused: int | None = None  # tokens found in the prefix cache when first admitted
        # The prompt positions whose logits are still needed, for prompt logprobs.
        self.unscored = range(0 if sampling.prompt_logprobs is None else len(prompt) - 1)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight


class Work(NamedTuple):
    """One sequence's share of a step: the positions from `start` to `end`."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # whether it reaches the sequence's last token
    scored: range  # the positions among them that give prompt logprobs
