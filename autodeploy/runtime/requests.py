"""Checking a request in the caller's thread, so that the engine only ever sees valid ones."""

import logging
import secrets
from array import array
from collections import abc
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from autodeploy.errors import CheckpointError, RequestError
from autodeploy.outputs import RequestOutput
from autodeploy.runtime.completion import Completion
from autodeploy.runtime.grammar import Grammar, compile_schema, read_vocabulary
from autodeploy.runtime.sequence import Sampling, Sequence
from autodeploy.runtime.text import Text
from autodeploy.sampling_params import DEFAULT_MAX_TOKENS, SamplingParams

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

logger = logging.getLogger("autodeploy")

# Our name for each setting of a generation config that is honoured.
GENERATION_CONFIG = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repetition_penalty": "repetition_penalty",
}
GENERATION_CONFIG_IF_SAMPLING = ("temperature", "top_k", "top_p", "min_p")

MAX_CHARACTERS_PER_TOKEN = 128  # longer text is refused without tokenizing it
EMPTY = "the prompt is empty"


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_seq_len: int
    cache_tokens: int
    whole_prompt_tokens: int | None  # max_num_tokens, if prompts may not be chunked


@dataclass(frozen=True)
class Request:
    prompt: str | None
    token_ids: np.ndarray
    completions: list[Completion]

    def result(self) -> RequestOutput:
        first = self.completions[0]
        scored = first.sequence.sampling.prompt_logprobs is not None
        return RequestOutput(
            self.prompt,
            self.token_ids.tolist(),
            first.prompt_logprobs if scored else None,
            [completion.output for completion in self.completions],
            first.sequence.reused or 0,
        )


def completions_of(requests: list[Request]) -> list[Completion]:
    return [completion for request in requests for completion in request.completions]


class RequestBuilder:
    def __init__(self, text: Text, limits: Limits, generation_config: Any) -> None:
        self.text, self.limits = text, limits
        self._defaults = _defaults(generation_config)
        eos = generation_config.eos_token_id
        eos = getattr(text.tokenizer, "eos_token_id", None) if eos is None else eos
        self._eos_ids = [] if eos is None else np.ravel(eos).tolist()
        if not all(isinstance(token, int) for token in self._eos_ids):
            raise CheckpointError(f"the generation config's eos_token_id is not ids: {eos!r}")
        self._eos_ids = [token for token in self._eos_ids if 0 <= token < limits.vocab_size]

    def build(
        self, prompts: abc.Sequence[Any], params: object, streams: bool = False,
        add_special_tokens: bool = True,
    ) -> list[Request]:  # fmt: skip
        """`params` is one `SamplingParams` or None for all prompts, or a list with one for each."""
        if not isinstance(params, list | tuple):
            resolved = [self._resolve(params)] * len(prompts)
        elif len(params) == len(prompts):
            resolved = _for_each_prompt(self._resolve, params)
        else:
            raise RequestError(f"{len(prompts)} prompts came with {len(params)} SamplingParams")
        are_texts = _for_each_prompt(self._is_text, prompts)
        encoded = self.text.encode(list(compress(prompts, are_texts)), add_special_tokens)
        ids = (
            next(encoded) if is_text else p for p, is_text in zip(prompts, are_texts, strict=True)
        )
        return _for_each_prompt(partial(self._request, streams), prompts, ids, resolved)

    def _request(
        self, streams: bool, prompt: object, given_ids: object, params: SamplingParams
    ) -> Request:
        ids = self._token_ids(given_ids)
        room = min(self.limits.max_seq_len, self.limits.cache_tokens + 1)
        new_tokens = params.max_tokens or max(DEFAULT_MAX_TOKENS, params.min_tokens or 0)
        max_length = min(len(ids) + new_tokens, room)
        matcher, completions = self._matcher(params.json_schema), []
        for index in range(params.n):
            grammar = None if matcher is None else Grammar(matcher, len(ids))
            sequence = Sequence(ids, max_length, self._sampling(params, index), grammar)
            completions.append(Completion(index, sequence, self.text, params, streams))
        return Request(prompt if isinstance(prompt, str) else None, ids, completions)

    @cached_property
    def vocabulary(self) -> "LLTokenizer":
        tokenizer = self.text.require("a JSON schema")
        return read_vocabulary(tokenizer, self.limits.vocab_size, self._eos_ids)

    def _matcher(self, schema: dict[str, Any] | None) -> "LLMatcher | None":
        if schema is None:
            return None
        if not self._eos_ids:
            raise RequestError("a JSON schema needs an end-of-text token, and this model has none")
        return compile_schema(schema, self.vocabulary)

    def _is_text(self, prompt: object) -> bool:
        """Text that cannot be tokenized is refused here."""
        if not isinstance(prompt, str):
            return False
        if not prompt:
            raise RequestError(EMPTY)
        if len(prompt) > self.limits.max_seq_len * MAX_CHARACTERS_PER_TOKEN:
            raise RequestError(
                f"the prompt has {len(prompt)} characters, over {MAX_CHARACTERS_PER_TOKEN} "
                f"for each of max_seq_len's {self.limits.max_seq_len} tokens"
            )
        self.text.check(prompt)
        return True

    def _token_ids(self, prompt: Any) -> np.ndarray:
        limits, ids = self.limits, np.array(None)
        if isinstance(prompt, torch.Tensor):
            prompt = prompt.tolist()
        with suppress(ValueError, TypeError, OverflowError):
            if not isinstance(prompt, list | tuple):
                ids = np.array(prompt)
            elif not (prompt and isinstance(prompt[0], bool)):
                ids = np.array(array("q", prompt))  # numpy alone is slower, and takes strings too
        if ids.size == 0:
            raise RequestError(EMPTY)
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise RequestError(f"a prompt is text or a flat list of token ids, not {prompt!r:.80}")
        if len(ids) >= limits.max_seq_len:
            raise RequestError(
                f"the prompt has {len(ids)} tokens, and max_seq_len is {limits.max_seq_len}, "
                "which must also hold at least one new token"
            )
        if len(ids) > limits.cache_tokens:
            raise RequestError(
                f"the prompt has {len(ids)} tokens, but the whole KV cache holds "
                f"{limits.cache_tokens}; raise kv_cache_config.max_tokens"
            )
        if len(ids) > (limits.whole_prompt_tokens or len(ids)):
            raise RequestError(
                f"the prompt has {len(ids)} tokens, but max_num_tokens is "
                f"{limits.whole_prompt_tokens} and enable_chunked_prefill is off"
            )
        self.check_vocabulary("the prompt", int(ids.min()), int(ids.max()))
        return ids

    def check_vocabulary(self, where: str, *tokens: int) -> None:
        size = self.limits.vocab_size
        for token in tokens:
            if not 0 <= token < size:
                raise RequestError(f"{where} has the id {token}, outside the vocabulary of {size}")

    def _resolve(self, params: object) -> SamplingParams:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise RequestError(f"expected SamplingParams, not {type(params).__name__}")
        given = {name: value for name, value in vars(params).items() if value is not None}
        fields = self._defaults | given
        if "min_tokens" in fields and "max_tokens" in fields:  # a default yields to the request
            if "min_tokens" not in given:
                fields["min_tokens"] = min(fields["min_tokens"], fields["max_tokens"])
            elif "max_tokens" not in given:
                fields["max_tokens"] = max(fields["min_tokens"], fields["max_tokens"])
        if params.json_schema is not None:
            fields["min_tokens"] = params.min_tokens
        if given.keys() & {"top_k", "top_p", "min_p", "seed"} or params.n != 1:
            fields.setdefault("temperature", 1.0)  # these ask for sampling
        params = SamplingParams(**fields)  # fields may have been assigned since they were checked
        self.check_vocabulary("stop_token_ids", *params.stop_token_ids)
        self.check_vocabulary("logit_bias", *params.logit_bias or ())
        if params.stop:
            self.text.require("`stop`")
        return params

    def _sampling(self, params: SamplingParams, index: int) -> Sampling:
        top_k = max(params.top_k or 0, 0)
        drawing: dict[str, Any] = {}
        if params.temperature and top_k != 1:
            seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
            drawing = {
                "temperature": params.temperature,
                "top_k": top_k if top_k < self.limits.vocab_size else 0,
                "top_p": params.top_p or 1.0,
                "min_p": params.min_p or 0.0,
                "seed": int(np.random.SeedSequence([seed, index]).generate_state(1, np.uint64)[0]),
            }
        return Sampling(
            **drawing,
            repetition_penalty=params.repetition_penalty or 1.0,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=params.logit_bias or {},
            min_tokens=params.min_tokens or 0,
            stop_ids=frozenset(
                params.stop_token_ids + ([] if params.ignore_eos else self._eos_ids)
            ),
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs if index == 0 else None,
        )


def _for_each_prompt[Result](
    work: abc.Callable[..., Result], first: abc.Sequence[Any], *others: abc.Iterable[Any]
) -> list[Result]:
    """As `map`. An error says which of several prompts it is about."""
    results: list[Result] = []
    try:
        for arguments in zip(first, *others, strict=True):
            results.append(work(*arguments))
    except RequestError as error:
        raise RequestError(f"prompt {len(results)}: {error}" if first[1:] else error) from None
    return results


def _defaults(generation_config: Any) -> dict[str, Any]:
    names = dict(GENERATION_CONFIG)
    defaults: dict[str, Any] = {}
    if generation_config.do_sample:
        names |= {name: name for name in GENERATION_CONFIG_IF_SAMPLING}
        defaults["temperature"] = 1.0
    for theirs, ours in names.items():
        if (value := getattr(generation_config, theirs, None)) is not None:
            defaults[ours] = value
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise CheckpointError(f"the checkpoint's generation config is invalid: {error}") from None
    logger.info("sampling defaults from the generation config: %s", defaults or "greedy")
    return defaults
