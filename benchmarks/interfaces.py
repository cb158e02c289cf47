"""Time a decode step through each interface and each kind of sampling.

python benchmarks/interfaces.py MODEL [KEY=VALUE ...]
"""

import asyncio
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from autodeploy import LLM, SamplingParams, auto_deploy
from autodeploy.config import parse_assignment

PROMPT_TOKENS, NEW_TOKENS = 100, 200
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


def streams(llm: LLM, prompts: list[Any], params: SamplingParams) -> object:
    return [list(llm.stream(prompt, params)) for prompt in prompts]


def async_streams(llm: LLM, prompts: list[Any], params: SamplingParams) -> object:
    async def read(prompt: Any) -> object:
        return [piece async for piece in llm.stream_async(prompt, params)]

    async def together() -> object:
        return await asyncio.gather(*map(read, prompts))

    return asyncio.run(together())


def ms_per_step(
    llm: LLM, interface: Interface, batch: int, sampling: str = "greedy", text: bool = False
) -> float:
    """The whole call, prefill included, over its steps: the second of two runs."""
    params = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, **SAMPLING[sampling])
    for _ in range(2):
        ids = [random.choices(range(1000, 30000), k=PROMPT_TOKENS) for _ in range(batch)]
        prompts = llm.tokenizer.batch_decode(ids) if text else ids
        start = time.perf_counter()
        interface(llm, prompts, params)
    return (time.perf_counter() - start) / NEW_TOKENS * 1e3


def main(model: str, *assignments: str) -> None:
    random.seed(0)
    with auto_deploy(model, [parse_assignment(assignment) for assignment in assignments]) as llm:
        timed = partial(ms_per_step, llm)
        for batch in (1, 2, 4, 8, 32, 64, 256):
            figures = {"ids": timed(LLM.generate, batch)}
            if batch in (1, 64):
                figures |= {name: timed(LLM.generate, batch, name) for name in list(SAMPLING)[1:]}
                figures["stream"] = timed(streams if batch == 1 else async_streams, batch)
                if llm.tokenizer is not None:
                    figures["text"] = timed(LLM.generate, batch, text=True)
            print(f"batch {batch}:", "; ".join(f"{k} {ms:.3f}" for k, ms in figures.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
