import math

import pytest
import torch
import torch.nn.functional as F

from tests.transforms.harness import Rewritten, normalised

NORM, ROPE = ["match_rmsnorm_pattern"], ["match_rope_pattern", "simplify_layout"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, z, w: w * normalised(x).to(x.dtype),
        lambda x, y, z, w: (normalised(x) * (1 + w.float())).type_as(x),
        lambda x, y, z, w: (w * normalised(x)).to(x.dtype),
        lambda x, y, z, w: normalised(x).to(x.dtype),
        lambda x, y, z, w: x * (x.float().pow(2).mean(2, True) + 0.1).pow(-0.5) * w.float(),
        lambda x, y, z, w: F.rms_norm(x, (16,), w, 0.1),
    ],
)
def test_rmsnorm_spellings(function, dtype):
    assert Rewritten(NORM, function, dtype=dtype, w=(16,)).ops == ["rms_norm"]


def variance_used_twice(x, y, z):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(variance + 0.1) + variance


def test_rmsnorm_near_misses():
    assert Rewritten(NORM, variance_used_twice).declined("`mean` is also used by `add`")
    in_bfloat16 = Rewritten(
        NORM, lambda x, y, z: x * torch.rsqrt(x.pow(2).mean(-1, True) + 0.1), dtype=torch.bfloat16
    )
    assert in_bfloat16.declined("not float32")
    for other in (
        lambda x, y, z: y * torch.rsqrt(x.pow(2).mean(-1, True) + 0.1),
        lambda x, y, z: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, True), 0.1, alpha=2)),
    ):
        assert Rewritten(NORM, other).matches == 0


def test_a_weight_for_each_head_stays_outside_the_norm():
    shapes = [(1, 5, 2, 8)] * 3
    result = Rewritten(NORM, lambda x, y, z, w: normalised(x) * w, shapes, w=(2, 8))
    assert result.ops == ["rms_norm", "mul"]


def by_halves(x, cos, sin, split=None):
    split = split or x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., split:], x[..., :split]), -1) * sin


def by_pairs(x, cos, sin):
    return sin * torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) + cos * x


def with_half_width_factors(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize(
    ("rotate", "width"), [(by_halves, 8), (by_pairs, 8), (with_half_width_factors, 4)]
)
def test_rope_spellings(rotate, width, heads_first, partial):
    def function(x, cos, sin):
        x = x.transpose(1, 2) if heads_first else x
        cos, sin = (factor.unsqueeze(1 if heads_first else 2) for factor in (cos, sin))
        x = torch.cat((rotate(x[..., :8], cos, sin), x[..., 8:]), -1)
        return x.transpose(1, 2) if heads_first else x

    result = Rewritten(ROPE, function, [(1, 5, 3, 12 if partial else 8), *[(1, 5, width)] * 2])
    assert [op for op in result.ops if op not in ("stack", "reshape") or width == 8] == ["rope"]


def test_rope_near_misses():
    shared, per_head = [(1, 5, 3, 8), (1, 5, 1, 8), (1, 5, 1, 8)], [(1, 5, 3, 8)] * 3
    assert Rewritten(ROPE[:1], lambda *args: by_halves(*args, 3), shared).declined("two halves")
    assert Rewritten(ROPE[:1], by_halves, per_head).declined("shared by all heads")


def test_gelu_spelled_out():
    def gelu(cubic):
        inner = math.sqrt(2 / math.pi)
        return lambda x, y, z: 0.5 * x * (1.0 + torch.tanh(inner * (x + cubic * torch.pow(x, 3.0))))

    assert Rewritten(["match_gelu_pattern"], gelu(0.044715)).ops == ["gelu"]
    assert Rewritten(["match_gelu_pattern"], gelu(0.04472)).matches == 0


@pytest.mark.parametrize("activation", [F.silu, F.gelu, lambda x: F.gelu(x, approximate="tanh")])
def test_gated_activations(activation):
    passes = ["match_swiglu_pattern"]
    assert Rewritten(passes, lambda x, y, z: y * activation(x)).ops == ["gated_activation"]
    assert Rewritten(passes, lambda x, y, z: activation(x) * y[..., :1]).declined("shape")


def test_linear_layers():
    passes = ["match_linear_pattern", "simplify_layout"]

    def conv1d(x, y, z, w, b):
        return torch.addmm(b, x.view(-1, 16), w).view(1, -1, 8)

    assert Rewritten(passes, conv1d, w=(16, 8), b=(8,)).ops == ["linear"]
    assert Rewritten(passes[:1], conv1d, w=(16, 8), b=(1,)).declined("one value for each output")


def test_a_norm_moves_before_a_transpose():
    def function(x, y, z):
        return normalised(x.transpose(1, 2)).transpose(1, 2)

    assert Rewritten([*NORM, "simplify_layout"], function, [(1, 5, 3, 8)] * 3).ops == ["rms_norm"]
    blocked = Rewritten(
        ["simplify_layout"],
        lambda x, y, z: x.transpose(1, 2).sin().transpose(1, 2),
        [(1, 5, 3, 8)] * 3,
    )
    assert blocked.declined("`sin` works on heads before tokens")
