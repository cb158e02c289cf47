"""Triton's MoE kernels on one rank's experts."""

import pytest
import torch

from autodeploy import custom_ops as ops
from tests.custom_ops.test_moe_kernels import HIDDEN, make_experts, moe
from tests.models import relative_error


@pytest.mark.parametrize(("tokens", "count"), [(1, 6), (9, 6), (40, 4)])
def test_the_ranks_experts_add_up_to_all_of_them(kernel_device, half, tokens, count):
    x = torch.randn(1, tokens, HIDDEN, device=kernel_device).to(half)
    weights, ids = torch.rand(tokens, count, device=kernel_device).topk(3)
    whole, total = make_experts("clamped", count, kernel_device, half), 0
    for first in (0, count // 2):
        own = ops.Experts(*(part[first : first + count // 2] for part in whole[:4]), *whole[4:])
        total += moe.moe(x, own._replace(first=first), ids.int(), weights).float()
    wide = ops.Experts(*(part.float() for part in whole[:4]), *whole[4:])
    expected = ops.moe(x.float(), wide, ids, weights)
    assert relative_error(total, expected) < (2e-3 if half == torch.float16 else 1e-2)
