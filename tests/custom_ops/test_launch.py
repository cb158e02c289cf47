import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

FAIL_AND_RETRY = """
from contextlib import suppress

import torch
from compile_kernels import collect_instead_of_loading

from autodeploy.custom_ops.kernels.launch import compiling_ahead
from autodeploy.custom_ops.kernels.sums import sum_parts

def rehearse():
    for width in range(100, 112):
        parts = torch.empty(4, width, device="meta")
        sum_parts(parts, None, parts[:2], False)

collect_instead_of_loading(90, loaded := set())
torch.set_num_threads(1)
with suppress(MemoryError), compiling_ahead(rehearse):
    raise MemoryError
with compiling_ahead(rehearse):
    pass
assert len(loaded) == 12
"""


@pytest.mark.slow
def test_a_failed_load_leaves_no_cancelled_kernel_for_the_next(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", FAIL_AND_RETRY],
        cwd=Path(__file__).parent,
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
