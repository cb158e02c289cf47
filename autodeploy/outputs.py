"""What generation returns."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(slots=True)
class Logprob:
    """A token's log-probability under the model, before temperature, penalties and filters."""

    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None


# For one position: the token that is there, and the likeliest alternatives, by id.
Logprobs = dict[int, Logprob]


@dataclass(slots=True)
class CompletionOutput:
    """One continuation of a prompt. In a stream, only what is new since the last piece."""

    index: int  # among the request's `n`
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None  # None until the last piece
    stop_reason: int | str | None = None  # the token id or string that stopped it


@dataclass(slots=True)
class RequestOutput:
    prompt: str | None  # None if the prompt was given as ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    num_cached_tokens: int  # of the prompt, served from the prefix cache
