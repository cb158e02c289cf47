import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"
INT4 = "model_kwargs.quantization_config={quant_method: awq, bits: 4, group_size: 16}"
# Bytes. The tiles were tuned with Triton 3.6, and other versions allocate registers differently.
SPILLED = 0 if triton.__version__.startswith("3.6") else 128
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10, 100: 227 << 10}  # for one program


@pytest.mark.parametrize(
    ("model", "capability", "settings"),
    [
        ("qwen3-0.6b", 90, []),
        ("glm-4.7-flash", 90, []),
        ("qwen3.5-4b", 90, []),
        ("llama-8b-nvfp4", 90, []),
        ("glm-4.7-flash", 80, []),
        ("qwen3-30b-a3b", 86, []),
        ("llama-8b-nvfp4", 86, ["kv_cache_config.dtype=fp8"]),  # which has no FP8 type
        ("llama-8b-fp8", 86, [INT4]),
        ("llama-8b-fp8", 100, []),
    ],
)
@pytest.mark.slow
def test_kernels_compile_and_fit(model, capability, settings):
    script = Path(__file__).with_name("compile_kernels.py")
    done = subprocess.run(
        [sys.executable, script, MODELS / model, str(capability), *settings],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    families = {"gemv", "gemm", "norm", "draw"}
    families |= {"latent", "merge"} if "glm" in model else {"write_cache", "prefill", "decode"}
    families |= (
        {"route", "expert_up", "grouped"} if "3b" in model or "glm" in model else {"activation"}
    )
    families |= {"conv", "scan", "chunk_scan", "gated_norm"} if "3.5" in model else set()
    assert {kernel["name"] for kernel in kernels} >= {f"{name}_kernel" for name in families}
    for kernel in kernels:
        assert kernel["waits_if_chained"], kernel
        # Prefill's widest tile spills, yet is the fastest that fits every GPU's shared memory.
        if capability == 90:
            assert kernel["name"] == "prefill_kernel" or kernel["spilled"] <= SPILLED, kernel
        assert kernel["shared"] <= SHARED_MEMORY[capability], kernel
