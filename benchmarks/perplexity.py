"""Perplexity with each kind of quantization, and the time of a decode step.

python benchmarks/perplexity.py [MODEL]

The text is the Python language reference that ships with the interpreter, as `pydoc_data.topics`.
"""

import hashlib
import math
import statistics
import sys
from pydoc_data.topics import topics

from autodeploy import SamplingParams, auto_deploy
from autodeploy.bench.run import timer_for

WINDOWS, WINDOW_TOKENS = 8, 1024
SETTINGS = {
    "16-bit weights": {},
    "FP8 weights": {"quantization": "fp8"},
    "NVFP4 weights": {"quantization": "nvfp4"},
    "FP8 KV cache": {"kv_cache_config": {"dtype": "fp8"}},
}


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    longest = sorted(dict.fromkeys(topics.values()), key=len)[-WINDOWS:]
    texts = [" ".join(text.split()) for text in longest]
    print("text:", hashlib.sha256("".join(texts).encode()).hexdigest()[:12])
    for title, settings in SETTINGS.items():
        with auto_deploy(model, max_seq_len=2 * WINDOW_TOKENS, **settings) as llm:
            windows = [llm.tokenize(text)[:WINDOW_TOKENS] for text in texts]
            results = llm.generate(windows, SamplingParams(max_tokens=1, prompt_logprobs=0))
            logprobs = [
                entry[token].logprob
                for result in results
                for token, entry in zip(
                    result.prompt_token_ids, result.prompt_logprobs, strict=True
                )
                if entry is not None
            ]
            print(
                f"{title:<16}perplexity {math.exp(-statistics.fmean(logprobs)):.3f} over "
                f"{len(logprobs)} tokens, weights {llm.memory.weights / 1e6:.0f} MB, "
                f"{timer_for(llm).step_ms(1, 4, 4):.1f} ms a step"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
