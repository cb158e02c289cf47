"""A deployed model, as users call it."""

import asyncio
import queue
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import closing, suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule

from autodeploy.config import Config
from autodeploy.errors import AutoDeployError, RequestError
from autodeploy.outputs import CompletionOutput, RequestOutput
from autodeploy.progress import progress
from autodeploy.runtime.completion import Completion, Event, is_last
from autodeploy.runtime.engine import Engine, Health, Stats
from autodeploy.runtime.generation import Generation
from autodeploy.runtime.memory import MemoryPlan
from autodeploy.runtime.pacing import stream_pause
from autodeploy.runtime.requests import Request, RequestBuilder, completions_of
from autodeploy.runtime.text import Conversation
from autodeploy.sampling_params import SamplingParams
from autodeploy.transforms import Report

SHORT_PROMPT = 2048  # characters or ids, which take under a millisecond to check and tokenize

Prompt = str | Sequence[int] | np.ndarray | Tensor
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """What `auto_deploy` returns. Calls from several threads or tasks are batched together."""

    def __init__(
        self,
        engine: Engine,
        requests: RequestBuilder,
        config: Config,
        graph: GraphModule,
        report: Report,
        memory: MemoryPlan,
    ) -> None:
        self._engine: Engine | None = engine
        self._requests = requests
        self.config, self.graph, self.report, self.memory = config, graph, report, memory
        self.device, self.tokenizer = engine.device, requests.text.tokenizer
        self.max_seq_len, self.vocab_size = requests.limits.max_seq_len, requests.limits.vocab_size
        self._stop_engine = weakref.finalize(self, engine.close)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Complete one prompt or several, given as text or token ids."""
        return self._run(self._requests.build(_as_batch(prompts), sampling_params))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        **template_arguments: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or several. Other keywords go to the chat template."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list)
        conversations: Any = messages if several else [messages]
        prompts = [self.render_chat(c, **template_arguments) for c in conversations]
        return self._run(self._requests.build(prompts, sampling_params, add_special_tokens=False))

    def chat_prompt(self, messages: Conversation, **template_arguments: Any) -> list[int]:
        """The token ids that `chat` would send, for `stream`."""
        return self.tokenize(self.render_chat(messages, **template_arguments), False)

    def render_chat(self, messages: Conversation, **template_arguments: Any) -> str:
        """The text that `chat` would send. It already holds the special tokens."""
        return self._requests.text.render_chat(messages, **template_arguments)

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self._requests.text.check(text)
        return next(self._requests.text.encode([text], add_special_tokens))

    def detokenize(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        self._requests.text.require("turning ids into text")
        self._requests.check_vocabulary("the list", *token_ids)
        return self._requests.text.decode(token_ids, skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token stands for, which may be part of a character. It needs llguidance."""
        self._requests.check_vocabulary("the call", token_id)
        return self._requests.vocabulary.decode_bytes([token_id])

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Generator[CompletionOutput, None, None]:
        """Yield each token's piece of the answer. Closing or dropping the stream cancels it."""
        (request,) = self._build_stream([prompt], sampling_params)  # errors come now

        def pieces() -> Generator[CompletionOutput, None, None]:
            with closing(self._events(request.completions)) as events:
                yield from map(_unless_error, events)

        return pieces()

    async def generate_async(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """`generate` for asyncio. Cancelling the task cancels its requests."""
        requests = await _off_the_loop(self._requests.build, _as_batch(prompts), sampling_params)
        events: list[Event] = []
        with Generation(self.engine, requests) as generation:
            while generation.unfinished:
                events += [event for _, event in await generation.take()]
        return _checked(generation.results(), events)

    async def stream_async(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[CompletionOutput, None]:
        """`stream` for asyncio."""
        requests = await _off_the_loop(self._build_stream, [prompt], sampling_params)
        with Generation(self.engine, requests) as generation:
            pause = 0.0
            while generation.unfinished:
                for _, event in await generation.take(pause):
                    yield _unless_error(event)
                pause = self.stream_pause()

    def prepare(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        add_special_tokens: bool = True,
    ) -> Generation:
        """Check and tokenize now, and stream later, several pieces at a time: for servers."""
        requests = self._requests.build(
            _as_batch(prompts), sampling_params, streams=True, add_special_tokens=add_special_tokens
        )
        return Generation(self.engine, requests)

    def stream_pause(self) -> float:
        """For how many seconds a stream should now let its pieces pile up, to spare the engine."""
        return stream_pause(self._engine.stats().running if self._engine else 0)

    @property
    def stats(self) -> Stats:
        return self.engine.stats()

    @property
    def health(self) -> Health:
        return self.engine.health()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise AutoDeployError("the model has been closed")
        return self._engine

    def close(self) -> None:
        """Stop the engine, and free the weights and the cache. Open requests get an error."""
        self._stop_engine()
        self._engine = None
        for name, weight in list(self.graph.named_buffers()):
            setattr(self.graph, name, torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _build_stream(self, prompts: Sequence[Prompt], params: Params) -> list[Request]:
        if getattr(params, "prompt_logprobs", None) is not None:
            raise RequestError("a stream has no prompt logprobs; use `generate`")
        return self._requests.build(prompts, [params], streams=True)

    def _run(self, requests: list[Request]) -> list[RequestOutput]:
        completions, events = completions_of(requests), []
        with (
            progress("Generating", len(completions)) as advance,
            closing(self._events(completions)) as arriving,
        ):
            for event in arriving:
                events.append(event)
                advance(1)
        return _checked([request.result() for request in requests], events)

    def _events(self, completions: list[Completion]) -> Generator[Event, None, None]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        endings: queue.SimpleQueue[None] = queue.SimpleQueue()  # each cuts a pause short

        def deliver(event: Event) -> None:
            events.put(event)
            if is_last(event):
                endings.put(None)

        engine = self.engine
        for completion in completions:
            completion.deliver = deliver
        try:
            engine.submit(completions)
            for _ in completions:
                while not is_last(event := _next(events)):
                    yield event
                    if events.empty() and (pause := self.stream_pause()):
                        with suppress(queue.Empty):
                            endings.get(timeout=pause)
                yield event
        except BaseException:  # Ctrl-C, or a stream that was left
            engine.cancel(completions)
            raise


def _as_batch(prompts: Any) -> Sequence[Any]:
    if isinstance(prompts, np.ndarray | Tensor):
        prompts = prompts.tolist()
    if not isinstance(prompts, list | tuple):
        return [prompts]
    is_one_prompt = prompts and isinstance(prompts[0], int | np.integer)
    return [prompts] if is_one_prompt else prompts


async def _off_the_loop(
    build: Callable[[Sequence[Any], Params], list[Request]], prompts: Sequence[Any], params: Params
) -> list[Request]:
    """One short, plain request takes less time than handing it to a thread would."""
    match prompts, params or SamplingParams():
        case [str() | list() as prompt], SamplingParams(n=1, json_schema=None):
            if len(prompt) <= SHORT_PROMPT:
                return build(prompts, params)
    return await asyncio.to_thread(build, prompts, params)


def _next(events: queue.SimpleQueue[Event]) -> Event:
    while True:  # a wait with no timeout can sleep through Ctrl-C
        with suppress(queue.Empty):
            return events.get(timeout=0.1)


def _unless_error(event: Event) -> CompletionOutput:
    if isinstance(event, AutoDeployError):
        raise event
    return event


def _checked(results: list[RequestOutput], events: list[Event]) -> list[RequestOutput]:
    """Raise the first failure, if any, with the results of the requests that did finish."""
    for event in events:
        if isinstance(event, RequestError):
            event.results = results
        _unless_error(event)
    return results
