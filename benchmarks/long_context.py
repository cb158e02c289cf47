"""Time decode at batch 1 after a long prompt, beside the floor with the KV cache counted.

python benchmarks/long_context.py [MODEL [TOKENS]]
"""

import statistics
import sys
import time
from itertools import pairwise

from autodeploy import SamplingParams, auto_deploy
from autodeploy.bench.floor import bytes_per_token, read_bandwidth

STEPS = 256


def main(model: str = "benchmarks/models/llama-8b", tokens: str = "32768") -> None:
    context = int(tokens)
    with auto_deploy(model, skip_loading_weights=True, max_seq_len=context + STEPS + 1) as llm:
        params = SamplingParams(max_tokens=STEPS + 1, temperature=0, ignore_eos=True)
        prompt = [position % llm.vocab_size for position in range(context)]
        arrivals = [time.perf_counter() for _ in llm.stream(prompt, params)]
    step = statistics.median(later - earlier for earlier, later in pairwise(arrivals))
    cached = (context + STEPS // 2) * llm.memory.page // llm.memory.tokens_per_block
    floor = (bytes_per_token(llm.graph) + cached) / read_bandwidth(llm.device)
    print(f"{step * 1e3:.2f} ms a step, {step / floor:.2f} times the floor of {floor * 1e3:.2f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
