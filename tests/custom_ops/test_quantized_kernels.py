"""Triton's kernels on quantized weights, against the references in float32."""

import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.formats import FP8, Format, bits_per_weight
from autodeploy.formats.codes import E4M3, to_e4m3
from tests.custom_ops.weights import FORMATS, quantized
from tests.models import relative_error

pytest.importorskip("triton")
import triton
import triton.language as tl

from autodeploy.custom_ops.kernels import fp8, gemm_tiles, linear, moe, narrow, rows, scaled_mm
from tests.custom_ops.test_linear_kernels import TOLERANCE, make_norm

ROUNDED_INPUTS = {"fp8": FP8, "block_fp8": Format("fp8", 128, True)}


def in_float32(weight):
    return weight._replace(dtype=torch.float32)


@pytest.fixture
def draw(kernel_device, half):
    return lambda *shape, dtype=half: torch.randn(shape, device=kernel_device).to(dtype)


def check_linear(draw, format, tokens, n, k, dtype):
    weight = quantized(draw(2 * n, k, dtype=dtype) * k**-0.5, format)
    x, addend, residual, bias, scale = (
        draw(*shape, dtype=dtype) for shape in [(1, tokens, k)] * 2 + [(1, tokens, n), [2 * n], [k]]
    )
    found, _ = linear.linear(
        x, weight, bias, addend, make_norm(scale, dtype), "silu", True, residual / 8
    )
    expected, _ = ops.linear(
        x.float(), in_float32(weight), bias.float(), addend.float(),
        make_norm(scale.float(), torch.float32), "silu", True, residual.float() / 8,
    )  # fmt: skip
    assert relative_error(found, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("tokens", [1, 3, 40, 200])
@pytest.mark.parametrize("format", FORMATS)
def test_linear(draw, half, format, tokens):
    check_linear(draw, format, tokens, 25, 352 if format in ("mxfp4", "int4") else 368, half)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("format", ["block_fp8", "nvfp4", "int4"])
def test_linear_in_float32(draw, format, tokens):
    check_linear(draw, format, tokens, 25, 160, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(2048, 4096), (1024, 18944)])
@pytest.mark.parametrize("format", ["fp8", "nvfp4", "int4"])
def test_linear_at_full_size(format, n, k):
    def draw(*shape, dtype):
        return torch.randn(shape, device="cuda").to(dtype)

    for tokens in (1, 16, 400):
        check_linear(draw, format, tokens, n, k, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("format", ["fp8", "nvfp4", "int4"])
def test_each_tile_at_full_size(format, gated):
    weight = quantized(torch.randn(4096, 9216).cuda().bfloat16() / 96, format)
    parts = {"activation": "silu", "gated": True} if gated else {}
    pdl = torch.cuda.get_device_capability() >= (9, 0)
    for tokens in (16, 30, 64, 190):
        x = torch.randn(1, tokens, 9216).cuda().bfloat16()
        expected = ops.linear(x.float(), in_float32(weight), **parts)
        found = linear.linear(x, weight, **parts, pdl=pdl)
        assert relative_error(found, expected) < TOLERANCE[x.dtype], tokens


@pytest.mark.parametrize("format", FORMATS)
def test_a_deep_product_is_split(draw, half, format):
    x, bias, weight = draw(1, 3, 2144), draw(20), quantized(draw(20, 2144) / 46, format)
    assert gemm_tiles.gemm_tile(3, 20, 2144, False, bits_per_weight(weight), False).splits > 1
    expected = ops.linear(x.float(), in_float32(weight), bias.float())
    assert relative_error(linear.linear(x, weight, bias), expected) < TOLERANCE[half]


@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_each_token_has_its_own_range_in_float16(draw, half, kernel_device, format):
    sizes = [1e-4, 1, 1e3] if half == torch.float16 else [1e-20, 1, 1e20]
    x = (draw(1, 3, 256).float() * torch.tensor(sizes, device=kernel_device)[:, None]).to(half)
    weight = quantized(draw(32, 256) / 2, format)
    found, expected = linear.linear(x, weight), ops.linear(x.float(), in_float32(weight))
    for size, row, wanted in zip(sizes, found[0], expected[0], strict=True):
        assert relative_error(row.float() / size, wanted / size) < TOLERANCE[half]


@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_outliers_beyond_float16_leave_the_other_columns_exact(draw, half, format):
    x, weight = draw(1, 1, 256) / 1000, quantized(draw(32, 256), format)
    x[..., :32] = 6e4 if half == torch.float16 else 1e9
    weight.scales[:, : 32 // weight.format.group] = 0  # so that only the small inputs count
    expected = ops.linear(x.float(), in_float32(weight))
    assert relative_error(linear.linear(x, weight), expected) < TOLERANCE[half]


@pytest.mark.parametrize("tokens", [1, 5])
def test_reordered_columns(draw, half, kernel_device, tokens):
    order = torch.randperm(96, device=kernel_device).int()
    x, weight = draw(1, tokens, 96), quantized(draw(24, 96), "int4")._replace(order=order)
    found = linear.linear(x, weight, norm=make_norm(None, half))
    expected = ops.linear(x.float(), in_float32(weight), norm=make_norm(None, torch.float32))
    assert relative_error(found, expected) < TOLERANCE[half]


def as_fp8(x, group):
    """What FP8 tensor cores are given: each row, or group of it, scaled to a largest of 448."""
    codes, scales, _ = narrow.to_fp8(x, None, None, group, False)
    size, values = group or x.shape[-1], codes.view(E4M3).float()
    assert all((piece.abs().amax(1) == 448).all() for piece in values.split(size, 1))
    scales = scales.repeat_interleave(size, 1)[:, : x.shape[-1]]
    exact = x[0].float() / scales
    assert ((values - exact).abs() <= (to_e4m3(exact).float() - exact).abs() + 1e-4).all()
    return (values * scales)[None]


@pytest.mark.parametrize("n", [48, 50])  # cuBLAS takes only multiples of 16
@pytest.mark.parametrize("format", ROUNDED_INPUTS)
def test_many_tokens_meet_fp8_weights_as_fp8(draw, half, format, n):
    x, weight, bias = (
        draw(1, 130, 352),
        quantized(draw(n, 352) / 9, ROUNDED_INPUTS[format]),
        draw(n),
    )
    expected = ops.linear(as_fp8(x, weight.format.group), in_float32(weight), bias.float())
    assert relative_error(linear.linear(x, weight, bias), expected) < TOLERANCE[half]
    expected = ops.linear(x[:, :16].float(), in_float32(weight), bias.float())
    assert relative_error(linear.linear(x[:, :16], weight, bias), expected) < TOLERANCE[half]


@pytest.mark.gpu
@pytest.mark.parametrize("format", ROUNDED_INPUTS)
def test_a_long_prompt_meets_fp8_weights_in_cublas(format):
    x, weight, bias = (torch.randn(s).cuda().bfloat16() for s in [(1, 301, 512), (400, 512), 400])
    weight = quantized(weight / 9, ROUNDED_INPUTS[format])
    rounded = as_fp8(x, weight.format.group) if scaled_mm.cublas_takes(x, weight) else x.float()
    expected = ops.linear(rounded, in_float32(weight), bias.float())
    assert relative_error(linear.linear(x, weight, bias), expected) < TOLERANCE[x.dtype]


def make_experts(draw, format, count, hidden, width):
    up, down = draw(count, 2 * width, hidden) / 12, draw(count, hidden, width) / 9
    return ops.Experts(quantized(up, format), quantized(down, format), None, None, "silu", True)


@pytest.mark.parametrize(("tokens", "count"), [(1, 5), (9, 4), (40, 4)])
@pytest.mark.parametrize("format", FORMATS)
def test_experts(draw, half, kernel_device, format, tokens, count):
    width = 96 if format in ("mxfp4", "int4") else 80  # an odd number of groups
    x, experts = draw(1, tokens, 160), make_experts(draw, format, count, 160, width)
    weights, ids = torch.rand(tokens, count, device=kernel_device).topk(3)
    exact = experts._replace(up=in_float32(experts.up), down=in_float32(experts.down))
    expected = ops.moe(x.float(), exact, ids, weights)
    assert relative_error(moe.moe(x, experts, ids, weights), expected) < TOLERANCE[half]


@pytest.mark.parametrize("format", ROUNDED_INPUTS)
@pytest.mark.slow
def test_busy_experts_meet_fp8_weights_as_fp8(draw, half, kernel_device, format):
    x, experts = draw(1, 140, 160), make_experts(draw, ROUNDED_INPUTS[format], 2, 160, 144)
    weights, ids = torch.rand(140, 2, device=kernel_device).topk(2)
    exact = experts._replace(up=in_float32(experts.up), down=in_float32(experts.down))
    expected = ops.moe(as_fp8(x, experts.up.format.group), exact, ids, weights)
    first_only = experts._replace(down=experts.down._replace(format=FORMATS[format]))
    assert relative_error(moe.moe(x, first_only, ids, weights), expected) < TOLERANCE[half]
    # Rounding the hidden values too adds what three bits of mantissa must: 2.7%.
    assert 0.02 < relative_error(moe.moe(x, experts, ids, weights), expected) < 0.03


@pytest.mark.parametrize("format", FORMATS)
def test_rows_are_decoded_exactly(draw, kernel_device, format):
    table = quantized(draw(20, 608), format)
    ids = torch.tensor([[19, 0, 7, 7]], device=kernel_device)
    assert torch.equal(rows.dequantize(table), table.dequantize())
    assert torch.equal(rows.lookup(table, ids), table.dequantize()[ids])
    assert torch.equal(ops.lookup(table, ids), table.dequantize()[ids])


@triton.jit
def round_trip_kernel(x, codes, values, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    tl.store(codes + index, fp8.to_e4m3(tl.load(x + index)))
    tl.store(values + index, fp8.from_e4m3(fp8.to_e4m3(tl.load(x + index))))


def test_every_float16_rounds_to_fp8_as_in_torch_and_is_clamped(kernel_device):
    x = torch.arange(-(2**15), 2**15, device=kernel_device).short().view(torch.float16).float()
    x = x.nan_to_num(0, 1e30, -1e30)
    codes, values = torch.empty_like(x, dtype=torch.uint8), torch.empty_like(x)
    round_trip_kernel[(1,)](x, codes, values, len(x), num_warps=16)
    expected = to_e4m3(x).float()
    assert torch.equal(codes.view(E4M3).float(), expected) and torch.equal(values, expected)
