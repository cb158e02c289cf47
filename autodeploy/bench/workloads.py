"""The workloads. They are greedy, ignore EOS, and use fresh random ids, so no prefix is reused."""

import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

# Runs prompts until each has its number of new tokens on the host.
Generate = Callable[[list[list[int]], list[int]], object]

DECODE_STEPS = 256


class Timer:
    def __init__(self, generate: Generate, vocab_size: int) -> None:
        self._generate, self._random = generate, random.Random(0)
        self._ids = (1000, 30000) if vocab_size >= 30000 else (0, vocab_size)

    def seconds(self, prompt_lengths: list[int], new_tokens: list[int]) -> float:
        prompts = [[self._random.randrange(*self._ids) for _ in range(n)] for n in prompt_lengths]
        start = time.perf_counter()
        self._generate(prompts, new_tokens)
        return time.perf_counter() - start

    def median_ms(self, batch: int, prompt: int, new: int) -> float:
        """Of three runs, after one that warms up."""
        runs = [self.seconds([prompt] * batch, [new] * batch) for _ in range(4)]
        return statistics.median(runs[1:]) * 1e3

    def step_ms(self, batch: int, prompt: int, steps: int) -> float:
        return (self.median_ms(batch, prompt, steps + 1) - self.median_ms(batch, prompt, 1)) / steps


class Workload(NamedTuple):
    title: str
    unit: str
    context: int  # the longest sequence that it needs
    step: tuple[int, int, int]  # requests, prompt and new tokens whose last step is typical of it
    measure: Callable[[Timer], float]
    floor: Callable[[float], float]  # the best figure possible, given one read of the weights in ms


def _decode(batch: int, prompt: int) -> Workload:
    def step_ms(timer: Timer) -> float:
        return timer.step_ms(batch, prompt, DECODE_STEPS)

    context = prompt + DECODE_STEPS + 1
    return Workload(f"decode, batch {batch}", "ms", context, (batch, prompt, 4), step_ms, float)


def _first_token(prompt: int) -> Workload:
    def first_token_ms(timer: Timer) -> float:
        return timer.median_ms(1, prompt, 1)

    title = f"first token, {prompt} in"
    return Workload(title, "ms", prompt + 1, (1, prompt, 1), first_token_ms, float)


def _offline() -> Workload:
    shape = random.Random(1)
    prompts = [shape.randint(64, 512) for _ in range(256)]
    new_tokens = [shape.randint(64, 256) for _ in range(256)]

    def tokens_per_second(timer: Timer) -> float:
        timer.seconds(prompts, [4] * len(prompts))
        return sum(new_tokens) / timer.seconds(prompts, new_tokens)

    def floor(read_ms: float) -> float:
        return sum(new_tokens) / (max(new_tokens) * read_ms / 1e3)

    title = "offline, 256 requests"
    return Workload(title, "tokens/s", 512 + 256, (256, 32, 4), tokens_per_second, floor)


WORKLOADS = {
    "decode_b1_ms": _decode(1, 128),
    "decode_b16_ms": _decode(16, 512),
    "ttft_128_ms": _first_token(128),
    "ttft_8k_ms": _first_token(8192),
    "offline_tok_s": _offline(),
}
