"""Triton's linear, norm and activation kernels against the references."""

from functools import partial

import pytest
import torch
from torch.fx.node import map_aggregate

from autodeploy import custom_ops as ops
from tests.models import relative_error

pytest.importorskip("triton")
from autodeploy.custom_ops.kernels import activation, gemm_tiles, linear, norm

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def check(kernel, reference, *args, **kwargs):
    """The kernel in the inputs' dtype against the reference in float32."""

    def widen(x):
        return x.float() if isinstance(x, torch.Tensor) else x

    def as_tuple(x):
        return x if isinstance(x, tuple) else (x,)

    wide_args, wide_kwargs = map_aggregate(
        (args, kwargs), lambda x: torch.float32 if isinstance(x, torch.dtype) else widen(x)
    )
    expected, found = as_tuple(reference(*wide_args, **wide_kwargs)), kernel(*args, **kwargs)
    for got, wanted, usual in zip(
        as_tuple(found), expected, as_tuple(reference(*args, **kwargs)), strict=True
    ):
        assert (got.shape, got.dtype) == (usual.shape, usual.dtype)
        assert relative_error(got, wanted) < TOLERANCE[args[0].dtype]
    return as_tuple(found)


@pytest.fixture
def draw(kernel_device, half):
    return lambda *shape, dtype=half: torch.randn(shape, device=kernel_device).to(dtype)


def make_norm(weight, dtype, offset=0.0):
    return ops.Norm(weight, 0.1, offset, torch.float32, dtype)


FEATURES = [
    set(),
    {"norm", "bias"},
    {"norm", "addend", "silu", "gated"},
    {"gelu_tanh", "gated", "bias", "residual"},
    {"gelu", "bias"},
    {"residual"},
]


@pytest.mark.parametrize("tokens", [1, 3, 33, 70])
@pytest.mark.parametrize("features", FEATURES, ids=lambda f: "-".join(sorted(f)) or "plain")
def test_linear(draw, half, tokens, features):
    n, k = 50, 200
    rows = n * (2 if "gated" in features else 1)
    parts = {
        "bias": draw(rows),
        "addend": draw(1, tokens, k),
        "norm": make_norm(draw(k), half, offset=1.0),
        "gated": True,
        "residual": draw(1, tokens, n),
    }
    parts = {name: part for name, part in parts.items() if name in features}
    parts["activation"] = next(iter(features & {"silu", "gelu", "gelu_tanh"}), None)
    check(linear.linear, ops.linear, draw(1, tokens, k), draw(rows, k) * k**-0.5, **parts)


@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_deep_product_is_split_unevenly_unless_an_activation_follows(draw, activation):
    (tokens, n, k), parts = (20, 50, 3100), {"activation": activation}
    assert gemm_tiles.gemm_tile(tokens, n, k, False, 16, False).splits == 3
    parts |= {"bias": draw(n), "residual": draw(1, tokens, n)}
    check(linear.linear, ops.linear, draw(1, tokens, k), draw(n, k) * k**-0.5, **parts)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [9, 40, 150])
@pytest.mark.parametrize(("n", "k", "gated"), [(3000, 1024, True), (5000, 776, False)])
def test_wide_products_in_a_chain(n, k, gated, tokens):
    x, weight = (torch.randn(s).cuda().bfloat16() for s in [(1, tokens, k), (n + n * gated, k)])
    chained = partial(linear.linear, pdl=torch.cuda.get_device_capability() >= (9, 0))
    parts = {"activation": "silu", "gated": True} if gated else {}
    check(chained, ops.linear, x, weight * k**-0.5, **parts)


@pytest.mark.parametrize("tokens", [1, 5])
def test_linear_in_float32(draw, tokens):
    x, weight, scale = (draw(*s, dtype=torch.float32) for s in ((1, tokens, 96), (40, 96), (96,)))
    check(linear.linear, ops.linear, x, weight, norm=make_norm(scale, torch.float32))


def test_gemv_loops_over_rows_too_wide_for_registers(draw, half):
    k = 18944
    parts = {"addend": draw(1, 1, k), "norm": make_norm(draw(k), half)}
    check(linear.linear, ops.linear, draw(1, 1, k), draw(6, k) * k**-0.5, **parts)


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("width", [24, 3000])
def test_norms(draw, half, weighted, width):
    settings = make_norm(draw(width, dtype=torch.float32) if weighted else None, half, 1.0)
    check(norm.rms_norm, ops.rms_norm, draw(1, 5, 3, width), settings)
    wide = draw(1, 5, width, dtype=torch.float32)
    check(norm.add_rms_norm, ops.add_rms_norm, draw(1, 5, width), wide, settings, half)


@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_a_column_slice_gives_the_same_as_a_contiguous_copy(draw, half, tokens):
    fused, weight, settings = draw(1, tokens, 160), draw(32, 64), make_norm(draw(64), half)
    left, right = fused[..., 16:80], fused[..., 96:]
    for kernel, reference, others in [
        (activation.gated_activation, ops.gated_activation, (right, "silu")),
        (norm.add_rms_norm, ops.add_rms_norm, (right, settings)),
        (linear.linear, ops.linear, (weight, None, right, settings)),
        (linear.linear, ops.linear, (weight,)),
    ]:
        copies = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in (left, *others)]
        sliced, copied = check(kernel, reference, left, *others), check(kernel, reference, *copies)
        assert all(map(torch.equal, sliced, copied))
