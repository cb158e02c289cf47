"""Time loading a safetensors folder, beside safetensors' own read of its files onto the GPU.

python benchmarks/loading.py FOLDER [CONFIG]

If FOLDER does not exist, it gets random weights for CONFIG, which is llama-8b unless given.
"""

import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from autodeploy import auto_deploy

ROUNDS = 2


def write(folder: Path, config: str) -> None:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config))
    model.save_pretrained(folder, max_shard_size="5GB")


def plain_seconds(folder: Path) -> float:
    torch.cuda.empty_cache()
    start = time.perf_counter()
    shards = [load_file(path, device="cuda") for path in folder.glob("*.safetensors")]
    torch.cuda.synchronize()
    assert shards
    return time.perf_counter() - start


def main(folder: str, config: str = "benchmarks/models/llama-8b") -> None:
    if not (path := Path(folder)).exists():
        write(path, config)
    for _ in range(ROUNDS):
        plain = plain_seconds(path)
        with auto_deploy(path, max_seq_len=1024) as llm:
            ours = llm.report["load_weights"].seconds
        print(
            f"{llm.memory.weights / 1e9:.1f} GB: {ours:.2f} s, and {plain:.2f} s for a plain read"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
