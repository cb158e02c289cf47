"""Time autodeploy and transformers' `generate` on the CPU, in float32, in one run.

python benchmarks/cpu_against_transformers.py [MODEL]
"""

import random
import statistics
import sys
import time
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from autodeploy import LLM, SamplingParams, auto_deploy

ROUNDS = 3  # after one that warms up


def with_autodeploy(llm: LLM, prompts: list[list[int]], new_tokens: list[int]) -> None:
    params = [SamplingParams(max_tokens=n, temperature=0, ignore_eos=True) for n in new_tokens]
    llm.generate(prompts, params)


def with_transformers(model: Any, prompts: list[list[int]], new_tokens: list[int]) -> None:
    """One left-padded batch, which runs until its longest answer is done."""
    width, steps = max(map(len, prompts)), max(new_tokens)
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    model.generate(
        ids, attention_mask=ids != 0, min_new_tokens=steps, max_new_tokens=steps, do_sample=False
    )


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    llm = auto_deploy(name, device="cpu")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    engines = partial(with_autodeploy, llm), partial(with_transformers, model)
    draw = random.Random(0)
    workloads = {
        "1 request": [(32, 48)],
        "32 requests": [(draw.randint(16, 256), draw.randint(16, 96)) for _ in range(32)],
    }
    for title, sizes in workloads.items():
        timings: tuple[list[float], ...] = [], []
        for _ in range(ROUNDS + 1):  # fresh ids each round, so that no prefix is reused
            prompts = [[draw.randrange(1000, 30000) for _ in range(n)] for n, _ in sizes]
            for engine, seconds in zip(engines, timings, strict=True):
                start = time.perf_counter()
                engine(prompts, [new for _, new in sizes])
                seconds.append(time.perf_counter() - start)
        ours, theirs = (statistics.median(seconds[1:]) for seconds in timings)
        print(f"{title}: {ours:.2f} s, transformers {theirs:.2f} s, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
