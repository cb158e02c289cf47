"""Decode steps that fill the GPU, in which only the long sequences are split."""

from array import array

import numpy as np
import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.paged_attention import AttentionSite
from autodeploy.custom_ops.paged_mla_attention import LatentSite
from autodeploy.runtime.sequence import Sampling, Sequence, Work
from autodeploy.runtime.step_buffer import StepBuffer, shape_of
from tests.custom_ops.steps import TOLERANCE
from tests.models import relative_error

pytest.importorskip("triton")
from autodeploy.custom_ops.backends import triton_backend
from autodeploy.custom_ops.kernels import decode_attention, latent_attention

PAGE, OPTIONS = 32, ops.AttentionOptions(0.1)
CPU, GPU = torch.device("cpu"), torch.device("cuda")


def check(site, lengths, device):
    batch, pages = [], 0
    for length in lengths:
        sequence = Sequence(np.zeros(length), length + 1, Sampling())
        sequence.pages = array("q", range(pages, pages := pages + -(-length // PAGE)))
        batch.append(Work(sequence, length - 1, length, True, range(0)))
    buffer = StepBuffer(shape := shape_of(batch), pages, pages, PAGE, device)
    step = buffer.stage(batch, shape, buffer.views(shape)[1])
    step.plan = triton_backend.Planner([site], PAGE, len(batch), device).plan(step, captured=True)

    def draw(*shape):
        return torch.randn(shape, device=device).to(site.dtype)

    rows, cache = (1, len(batch)), draw(pages, *site.page_shape(PAGE))
    if isinstance(site, LatentSite):
        name, last = "paged_mla_attention", OPTIONS.scale
        inputs = [draw(*rows, site.heads, 32 + site.rotary), draw(*rows, site.rank)]
        inputs += [draw(*rows, 1, site.rotary), draw(site.heads * 64, site.rank) / site.rank**0.5]
    else:
        name, last = "paged_attention", OPTIONS
        inputs = [draw(*rows, n, site.head_dim) for n in (site.heads, *[site.kv_heads] * 2)]
    expected = getattr(ops, name)(*(x.float() for x in (*inputs, cache)), step, last)[0]
    for _ in range(2):  # the first must leave its counters at zero
        found = getattr(triton_backend, name)(*inputs, cache, step, last)[0]
        assert max(map(relative_error, found, expected)) < TOLERANCE[site.dtype]


def test_in_the_interpreter(interpreter, monkeypatch):
    monkeypatch.setattr(decode_attention, "SPLIT_WARPS", 1)
    monkeypatch.setattr(latent_attention, "SPLIT_PROGRAMS", 1)
    types = torch.float16, torch.float16, OPTIONS
    check(AttentionSite(2, 1, 16, *types), [3, 800, 385, 386], CPU)
    check(LatentSite(3, 32, 16, *types), [3, 800, 384, 385], CPU)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (AttentionSite, (32, 8, 128)),
        (AttentionSite, (32, 4, 128)),
        (AttentionSite, (32, 8, 64)),
        (LatentSite, (20, 512, 64)),
        (LatentSite, (16, 512, 64)),
    ],
)
def test_at_full_size(kind, sizes):
    site = kind(*sizes, torch.bfloat16, torch.bfloat16, OPTIONS)
    for count in (16, 40, 140):
        edges = [5000, 1, 256, 257, 258, 384, 385, 386]
        check(site, [*edges, *np.random.default_rng(0).integers(2, 700, count)], GPU)
