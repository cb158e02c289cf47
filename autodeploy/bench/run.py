"""Running the workloads on a deployed model, and laying out the figures."""

import time
from collections.abc import Iterable
from typing import Any

import psutil
import torch

from autodeploy.bench.experts import experts_hit
from autodeploy.bench.floor import bytes_per_token, read_bandwidth
from autodeploy.bench.workloads import WORKLOADS, Timer
from autodeploy.llm import LLM
from autodeploy.progress import progress
from autodeploy.sampling_params import SamplingParams


def timer_for(llm: LLM) -> Timer:
    def generate(prompts: list[list[int]], new_tokens: list[int]) -> object:
        plain = {"temperature": 0, "repetition_penalty": 1, "min_tokens": 0, "ignore_eos": True}
        params = {n: SamplingParams(max_tokens=n, **plain) for n in set(new_tokens)}
        return llm.generate(prompts, [params[n] for n in new_tokens])

    return Timer(generate, llm.vocab_size)


def run_benchmark(llm: LLM, names: Iterable[str]) -> dict[str, Any]:
    """Time the workloads, then close `llm` to make room for measuring the bandwidth."""
    llm.generate([0], SamplingParams(max_tokens=1, temperature=0))
    start_seconds = time.time() - psutil.Process().create_time()
    timer, figures = timer_for(llm), {}
    for name in names:
        fits = WORKLOADS[name].context <= min(llm.max_seq_len, llm.memory.tokens)
        with progress(f"Timing {WORKLOADS[name].title}"):
            figures[name] = WORKLOADS[name].measure(timer) if fits else None
    hits = {name: experts_hit(llm, timer, WORKLOADS[name]) for name in figures if figures[name]}
    llm.close()
    weight_bytes, bandwidth = bytes_per_token(llm.graph), read_bandwidth(llm.device)
    floor_ms = weight_bytes / bandwidth * 1e3
    return {
        "device": torch.cuda.get_device_name(llm.device) if llm.device.type == "cuda" else "CPU",
        "weight_bytes_per_token": weight_bytes,
        "bytes_per_second": bandwidth,
        "floor_ms": floor_ms,
        "start_s": start_seconds,
        "figures": figures,
        "experts_hit": hits,
        "share_of_floor": {
            name: _share(name, figure, floor_ms) for name, figure in figures.items() if figure
        },
    }


def _share(name: str, figure: float, floor_ms: float) -> float:
    ratio = WORKLOADS[name].floor(floor_ms) / figure
    return ratio if WORKLOADS[name].unit == "ms" else 1 / ratio


def format_results(results: dict[str, Any]) -> str:
    lines = [
        f"{results['device']}: a token reads {results['weight_bytes_per_token'] / 1e9:.3f} GB of "
        f"weights at {results['bytes_per_second'] / 1e9:,.0f} GB/s, "
        f"so the floor is {results['floor_ms']:.3f} ms a step"
    ]
    for name, figure in results["figures"].items():
        title, unit, context, *_ = WORKLOADS[name]
        if figure is None:
            lines.append(f"{title:<24}skipped: it needs a context of {context} tokens")
        else:
            number = f"{figure:,.3f}" if unit == "ms" else f"{figure:,.0f}"
            share = results["share_of_floor"][name]
            lines.append(f"{title:<24}{number:>11} {unit:<9}{share:>6.1%} of the floor")
            if (hit := results["experts_hit"][name]) is not None:
                lines[-1] += f", {hit:.1f} routed experts hit a layer"
    lines.append(f"{'start to first token':<24}{results['start_s']:>11.1f} s")
    return "\n".join(lines)
