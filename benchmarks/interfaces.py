"""Time a decode step through each interface and each kind of sampling.

python benchmarks/interfaces.py MODEL [KEY=VALUE ...]

A folder with no tokenizer gets one of made-up words. Every figure includes making the answer's
text, and "text" also starts from text.
"""

import asyncio
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from serving import made_up_tokenizer
from transformers import AutoConfig

from autodeploy import LLM, SamplingParams, auto_deploy
from autodeploy.config import parse_assignment

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 100, 200, 3
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.8, "seed": 0},
    "top-p": {"temperature": 0.8, "top_p": 0.9, "seed": 0},
    "top-k, top-p, penalty": {
        "temperature": 0.8,
        "top_k": 20,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
    },
    "logprobs": {"temperature": 0, "logprobs": 5},
}

Interface = Callable[[LLM, list[Any], SamplingParams], object]


def calls(llm: LLM, prompts: list[Any], params: SamplingParams) -> object:
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(lambda prompt: llm.generate(prompt, params), prompts))


def streams(llm: LLM, prompts: list[Any], params: SamplingParams) -> object:
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(lambda prompt: list(llm.stream(prompt, params)), prompts))


def async_streams(llm: LLM, prompts: list[Any], params: SamplingParams) -> object:
    async def read(prompt: Any) -> object:
        return [piece async for piece in llm.stream_async(prompt, params)]

    async def together() -> object:
        return await asyncio.gather(*map(read, prompts))

    return asyncio.run(together())


def ms_per_step(
    llm: LLM, interface: Interface, batch: int, sampling: str = "greedy", text: bool = False
) -> float:
    """The whole call, prefill included, over its steps: a median, after a run that warms up."""
    params = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, **SAMPLING[sampling])
    seconds = []
    for _ in range(1 + ROUNDS):
        ids = [random.choices(range(1000, 30000), k=PROMPT_TOKENS) for _ in range(batch)]
        prompts = llm.tokenizer.batch_decode(ids) if text else ids
        start = time.perf_counter()
        interface(llm, prompts, params)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]) / NEW_TOKENS * 1e3


def compare(llm: LLM, batches: tuple[int, ...] = (1, 2, 4, 8, 32, 64, 256)) -> None:
    timed = partial(ms_per_step, llm)
    for batch in batches:
        figures = {"ids": timed(LLM.generate, batch)}
        if batch in (1, 64):
            figures |= {name: timed(LLM.generate, batch, name) for name in list(SAMPLING)[1:]}
            figures["text"] = timed(LLM.generate, batch, text=True)
            figures["threads' ids"] = timed(calls, batch)
            figures["threads' streams"] = timed(streams, batch)
            figures["asyncio streams"] = timed(async_streams, batch)
        print(f"batch {batch}:", "; ".join(f"{k} {ms:.3f}" for k, ms in figures.items()))


def main(model: str, *assignments: str) -> None:
    random.seed(0)
    tokenizer = None
    if Path(model).is_dir() and not any(Path(model).glob("tokenizer*")):
        tokenizer = made_up_tokenizer(AutoConfig.from_pretrained(model).vocab_size)
    with auto_deploy(model, list(map(parse_assignment, assignments)), tokenizer=tokenizer) as llm:
        compare(llm)


if __name__ == "__main__":
    main(*sys.argv[1:])
