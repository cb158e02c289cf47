"""Every backend, and the paged reference, against attention over each whole sequence."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops import AttentionOptions
from autodeploy.custom_ops.backends.chunks import visible_pages
from autodeploy.custom_ops.paged_attention import AttentionSite
from autodeploy.formats.codes import E4M3, to_e4m3
from tests.custom_ops.steps import PAGE, PAGES, check_steps, needs_flashinfer

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@dataclass
class Case:
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    options: AttentionOptions = AttentionOptions(0.2)  # noqa: RUF009
    sinks: bool = False
    norm: bool = False
    rotary: int = 0
    interleaved: bool = False


CASES = {
    "plain": Case(),
    "window": Case(options=AttentionOptions(0.2, window=8), rotary=64),
    "long_window": Case(options=AttentionOptions(0.2, window=100), sinks=True),
    "chunk": Case(options=AttentionOptions(0.2, chunk=12), rotary=32, interleaved=True),
    "softcap": Case(options=AttentionOptions(0.3, softcap=1.0)),
    "alibi": Case(options=AttentionOptions(0.2, slopes=(0.5, 0.1, 0.02, 0.004)), sinks=True),
    "sinks": Case(sinks=True, norm=True),
    "head_24": Case(head_dim=24, norm=True, rotary=12),
    "head_80": Case(head_dim=80, rotary=80),
    "head_96": Case(head_dim=96, rotary=24, interleaved=True),
    "head_128": Case(head_dim=128, norm=True, rotary=128, options=AttentionOptions(0.1)),
    "head_256": Case(head_dim=256, options=AttentionOptions(0.1)),
    "seven_on_one": Case(heads=7, kv_heads=1),
    "no_grouping": Case(heads=2, kv_heads=2),
}


def check(backend, name, device, dtype, op=None, cache_dtype=None, **options):
    case, cache_scales = CASES[name], None
    if cache_dtype == E4M3:  # the smallest leaves its largest values beyond FP8's range
        cache_scales = torch.tensor([[0.05, 8], [8, 0.004]], device=device)[:, : case.kv_heads]
        cache_scales = cache_scales.contiguous()
    widths = [n * case.head_dim for n in (case.heads, case.kv_heads, case.kv_heads)]
    widths += [case.rotary] * 2
    sinks = torch.randn(case.heads, device=device).to(dtype) * 3 if case.sinks else None
    scales = torch.randn(2, case.head_dim, device=device).to(dtype) * 0.2

    def split(rows):
        *qkv, cos, sin = rows[None].split(widths, -1)
        rotation = ops.Rotation(cos / 2, sin / 2, case.interleaved) if case.rotary else None
        norms = [ops.Norm(s.clone(), 0.1, 1.0, torch.float32, rows.dtype) for s in scales]
        heads = (x.unflatten(-1, (-1, case.head_dim)) for x in qkv)
        return *heads, norms if case.norm else [None, None], rotation

    def whole(rows):
        q, k, v, norms, rotation = split(rows)
        q, k = map(ops.rms_norm, (q, k), norms) if case.norm else (q, k)
        q, k = (ops.rope(x, rotation) if rotation else x for x in (q, k))
        if cache_scales is not None:
            planes = zip((k, v), cache_scales[..., None], strict=True)
            k, v = (to_e4m3(x.to(dtype) / scale).float() * scale for x, scale in planes)
        elif cache_dtype is not None:
            k, v = (x.to(cache_dtype).float() for x in (k, v))
        return ops.attention(q, k, v, case.options, sinks)

    def paged(module, rows, cache, step):
        q, k, v, norms, rotation = split(rows)
        attend = op or module.paged_attention
        return attend(q, k, v, cache, step, case.options, sinks, *norms, rotation, cache_scales)

    sizes = case.heads, case.kv_heads, case.head_dim
    site = AttentionSite(*sizes, dtype, cache_dtype or dtype, case.options)
    check_steps(backend, site, device, sum(widths), paged, whole, **options)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_plain_torch(backend, name):
    check(backend, name, CPU, torch.float32)


@pytest.mark.parametrize("name", CASES)
def test_triton(kernel_device, half, name):
    check("triton", name, kernel_device, half)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", "long_window", "head_128"])
def test_triton_with_the_tiles_of_long_prefills(name, monkeypatch):
    monkeypatch.setattr("autodeploy.custom_ops.kernels.prefill_attention.SHORT_PREFILL", 0)
    check("triton", name, GPU, torch.bfloat16)


@pytest.mark.parametrize("cache_dtype", [E4M3, torch.float16])
@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_plain_torch_with_a_narrower_cache(backend, cache_dtype):
    check(backend, "long_window", CPU, torch.float32, cache_dtype=cache_dtype)


@pytest.mark.parametrize("name", ["plain", "long_window", "seven_on_one"])
def test_triton_with_an_fp8_cache(kernel_device, half, name, short_is_long):
    check("triton", name, kernel_device, half, cache_dtype=E4M3)


def test_triton_in_float32_with_a_16_bit_cache(kernel_device):
    check("triton", "plain", kernel_device, torch.float32, cache_dtype=torch.float16)


@pytest.mark.gpu
@needs_flashinfer
@pytest.mark.parametrize("name", ["plain", "sinks"])
def test_flashinfer_with_an_fp8_cache(name):
    check("flashinfer", name, GPU, torch.bfloat16, cache_dtype=E4M3)


@pytest.mark.parametrize("name", ["long_window", "head_24"])
@pytest.mark.slow
def test_triton_in_float32_on_padded_steps(kernel_device, name):
    check("triton", name, kernel_device, torch.float32, padded=True)


@pytest.mark.parametrize("name", ["head_128", "window", "sinks"])
def test_triton_hands_a_long_prompt_to_sdpa_if_that_can_take_it(
    kernel_device, half, name, short_is_long
):
    check("triton", name, kernel_device, half)
    assert short_is_long == ([160] if name == "head_128" else [])


@pytest.mark.gpu
@needs_flashinfer
@pytest.mark.parametrize(
    "name", [n for n, c in CASES.items() if c.head_dim in (64, 128, 256) and n != "alibi"]
)
def test_flashinfer(name):
    check("flashinfer", name, GPU, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", pytest.param("flashinfer", marks=needs_flashinfer)])
def test_the_highest_pages_of_a_pool_beyond_32_bit_offsets(backend):
    check(backend, "plain", GPU, torch.bfloat16, first_page=2**32 // (2 * 2 * PAGE * 64))


@pytest.mark.parametrize("name", ["plain", "window", "long_window", "chunk"])
def test_sequences_cut_to_their_visible_pages(name):
    def on_visible_pages(q, k, v, cache, step, options, *others):
        host = step.host  # as for a later table, whose entries follow those of others
        host = host._replace(page_starts=host.page_starts + 3, pages=np.pad(host.pages, 3))
        host = visible_pages(host, options, PAGE)
        assert host.page_starts[0] == 0 and host.page_starts[-1] == len(host.pages)
        assert PAGES not in host.pages
        step = replace(step, host=host, device=host._make(map(torch.from_numpy, host)))
        return ops.paged_attention(q, k, v, cache, step, options._replace(chunk=None), *others)

    check("reference", name, CPU, torch.float32, on_visible_pages)


def test_sinks_take_probability_and_add_no_value():
    q = k = torch.zeros(1, 1, 1, 4)
    sink = torch.tensor([math.log(3)])
    out = ops.attention(q, k, torch.ones(1, 1, 1, 4), AttentionOptions(1.0), sink)
    assert torch.allclose(out, torch.tensor(0.25))
