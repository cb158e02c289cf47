"""Every backend's absorbed MLA against attention over expanded keys and values."""

import pytest
import torch
import torch.nn.functional as F

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.paged_mla_attention import LatentSite
from autodeploy.custom_ops.weights import dense
from autodeploy.formats.codes import E4M3, to_e4m3
from tests.custom_ops.steps import PAGE, TOLERANCE, check_steps, needs_flashinfer
from tests.custom_ops.weights import quantized
from tests.models import relative_error

CPU, GPU = torch.device("cpu"), torch.device("cuda")

# Heads, then the sizes of the latent and of a head's plain key, rotary key and value.
SIZES = {
    "small": (3, 48, 24, 8, 40),
    "smallest": (4, 16, 16, 8, 16),
    "glm": (20, 512, 192, 64, 256),
    "deepseek": (128, 512, 128, 64, 128),
}


def check(backend, name, device, dtype, prologue=True, format=None, cache_dtype=None, **options):
    heads, rank, plain, rotary, value = SIZES[name]
    widths = [heads * (plain + rotary), rank, rotary, rotary, rotary]
    expansion = (torch.randn(heads * (plain + value), rank, device=device) * rank**-0.5).to(dtype)
    stored = expansion if format is None else quantized(expansion, format)
    expansion = dense(stored)
    scale = ops.AttentionOptions(1.5 * (plain + rotary) ** -0.5)
    norm_weight = (1 + torch.randn(rank, device=device) / 5).to(dtype)

    def split(rows):
        q, latent, key, cos, sin = rows[None].split(widths, -1)
        norm = ops.Norm(norm_weight, 0.1, 0.0, torch.float32, rows.dtype)
        parts = (norm, ops.Rotation(cos / 2, sin / 2, True)) if prologue else (None, None)
        return q.unflatten(-1, (heads, -1)), latent, key[:, :, None], *parts

    def whole(rows):
        q, latent, key, norm, rotation = split(rows)
        if prologue:
            q = torch.cat((q[..., :plain], ops.rope(q[..., plain:], rotation)), -1)
            latent, key = ops.rms_norm(latent, norm), ops.rope(key, rotation)
        if cache_dtype == E4M3:
            latent, key = to_e4m3(latent).float(), to_e4m3(key).float()
        k, v = (
            F.linear(latent, expansion.float()).unflatten(-1, (heads, -1)).split([plain, value], -1)
        )
        return ops.attention(q, torch.cat((k, key.expand(-1, -1, heads, -1)), -1), v, scale)

    def paged(module, rows, cache, step):
        q, latent, key, *parts = split(rows)
        return module.paged_mla_attention(q, latent, key, stored, cache, step, scale.scale, *parts)

    site = LatentSite(heads, rank, rotary, dtype, cache_dtype or dtype, scale)
    check_steps(backend, site, device, sum(widths), paged, whole, **options)


@pytest.mark.parametrize("prologue", [True, False])
@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_plain_torch(backend, prologue):
    check(backend, "small", CPU, torch.float32, prologue)


def test_triton(kernel_device, half):
    check("triton", "small", kernel_device, half)


def test_products_by_head_for_several_blocks_of_tokens(kernel_device, half, monkeypatch):
    from autodeploy.custom_ops.kernels import latent_heads

    if kernel_device == CPU:
        monkeypatch.setattr(latent_heads, "has_large_shared_memory", lambda: True)
    for name in ["small"] if kernel_device == CPU else SIZES:
        heads, rank, plain, _, value = SIZES[name]
        expansion = torch.randn(heads, plain + value, rank, device=kernel_device).to(half)
        for product, weight in (
            (latent_heads.absorb_keys, expansion[:, :plain]),
            (latent_heads.absorb_values, expansion[:, plain:].mT),
        ):
            x = torch.randn(100, heads, weight.shape[1], device=kernel_device).to(half)
            out = x.new_zeros(128, heads, weight.shape[2])
            product(x, expansion.flatten(0, 1), out[:100], False)
            expected = torch.einsum("thk,hkn->thn", x.float(), weight.float())
            assert relative_error(out[:100], expected) < TOLERANCE[half] and not out[100:].any()


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_plain_torch_with_quantized_weights_and_cache(backend):
    check(backend, "small", CPU, torch.float32, False, "nvfp4", E4M3)


@pytest.mark.parametrize(("format", "cache_dtype"), [("block_fp8", E4M3), ("nvfp4", None)])
def test_triton_with_quantized_weights_and_cache(kernel_device, half, format, cache_dtype):
    for name in ["small"] if kernel_device == CPU else ["smallest", "small", "glm"]:
        check("triton", name, kernel_device, half, False, format, cache_dtype)


@pytest.mark.gpu
@needs_flashinfer
def test_flashinfer_with_quantized_weights_and_cache():
    check("flashinfer", "glm", GPU, torch.bfloat16, False, "block_fp8", E4M3)


def test_triton_expands_a_long_prompt(kernel_device, half, short_is_long):
    for name in ["small"] if kernel_device == CPU else ["small", "glm", "deepseek"]:
        check("triton", name, kernel_device, half)
    assert set(short_is_long) == {160}


def test_triton_in_float32_on_padded_steps(kernel_device):
    check("triton", "small", kernel_device, torch.float32, prologue=False, padded=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["glm", "deepseek"])
@pytest.mark.parametrize("backend", ["triton", pytest.param("flashinfer", marks=needs_flashinfer)])
def test_real_sizes_on_the_highest_pages_of_a_large_pool(backend, name):
    check(backend, name, GPU, torch.bfloat16, first_page=2**31 // (PAGE * 576))
