"""Every backend, and the paged reference, against attention over each whole sequence."""

import importlib.util
import math
import random
from array import array
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops import AttentionOptions
from autodeploy.custom_ops.backends import BACKENDS
from autodeploy.custom_ops.backends.chunks import split_chunks
from autodeploy.custom_ops.paged_attention import AttentionSite
from autodeploy.custom_ops.step import StepShape
from autodeploy.runtime.sequence import Sampling, Sequence, Work
from autodeploy.runtime.step_buffer import StepBuffer, shape_of
from tests.models import relative_error

PAGE = 4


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
    "sinks": Case(sinks=True, norm=True),
    "head_24": Case(head_dim=24, norm=True, rotary=12),
    "head_80": Case(head_dim=80, rotary=80),
    "head_96": Case(head_dim=96, rotary=24, interleaved=True),
    "head_128": Case(head_dim=128, norm=True, rotary=128, options=AttentionOptions(0.1)),
    "head_256": Case(head_dim=256, options=AttentionOptions(0.1)),
    "seven_on_one": Case(heads=7, kv_heads=1),
    "no_grouping": Case(heads=2, kv_heads=2),
}

# New tokens for each of three sequences, step by step: prefills, mixed steps, then decodes.
STEPS = [(150, 7, 1), (9, 1, 7), (1, 1, 0), (1, 1, 1)]


class Harness:
    def __init__(self, backend, case, device, dtype, pages=64, first_page=0):
        self.case, self.device, self.dtype = case, device, dtype
        site = AttentionSite(case.heads, case.kv_heads, case.head_dim, dtype, case.options)
        self.cache = torch.empty(pages + 1, *site.page_shape(PAGE), dtype=dtype, device=device)
        self.cache[first_page:] = torch.nan
        self.buffer = StepBuffer(StepShape(256, 8, 8, 1), 256, pages, PAGE, device)
        module = next(b for b in BACKENDS if b.name == backend.replace("reference", "torch")).load()
        self.planner = module.Planner([site], PAGE, 8, device)
        self.op = ops.paged_attention if backend == "reference" else module.paged_attention

        self.lengths = [sum(counts) for counts in zip(*STEPS, strict=True)]
        free = random.Random(0).sample(range(first_page + 1, pages - 1), pages - first_page - 2)
        free += [first_page, pages - 1]
        self.sequences = [Sequence(np.zeros(n), n + 1, Sampling()) for n in self.lengths]
        for sequence in self.sequences:
            sequence.pages = array(
                "q", (free.pop() for _ in range(math.ceil(sequence.length / PAGE)))
            )

        # Q, K, V, cos and sin for every token, as column slices of one matrix.
        self.widths = [n * case.head_dim for n in (case.heads, case.kv_heads, case.kv_heads)]
        self.widths += [case.rotary] * 2
        self.rows = [self.draw(n, sum(self.widths)) for n in self.lengths]
        for rows in self.rows:
            rows[:, sum(self.widths[:3]) :].mul_(0.7)
        self.sinks = self.draw(case.heads) * 3 if case.sinks else None
        self.norms = [
            ops.Norm(self.draw(case.head_dim) * 0.2, 0.1, 1.0, torch.float32, dtype)
            if case.norm
            else None
            for _ in "qk"
        ]

    def draw(self, *shape):
        return torch.randn(shape, device=self.device).to(self.dtype)

    def split(self, rows):
        *qkv, cos, sin = rows[None].split(self.widths, -1)
        rotation = ops.Rotation(cos, sin, self.case.interleaved) if self.case.rotary else None
        return *(x.unflatten(-1, (-1, self.case.head_dim)) for x in qkv), rotation

    def expected(self, index):
        q, k, v, rotation = self.split(self.rows[index].float())
        if self.case.norm:
            q, k = (
                ops.rms_norm(x, norm._replace(dtype=torch.float32))
                for x, norm in zip((q, k), self.norms, strict=True)
            )
        if rotation is not None:
            q, k = ops.rope(q, rotation), ops.rope(k, rotation)
        return ops.attention(q, k, v, self.case.options, self.sinks)[0]

    def run(self, padded):
        expected, done = [self.expected(index) for index in range(3)], [0, 0, 0]
        tolerance = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}[self.dtype]
        for counts in STEPS:
            order = sorted((i for i in range(3) if counts[i]), key=lambda i: counts[i] > 1)
            spans = [(i, slice(done[i], done[i] + counts[i])) for i in order]
            batch = [Work(self.sequences[i], s.start, s.stop, True, range(0)) for i, s in spans]
            shape = shape_of(batch)
            if padded:
                shape = StepShape(
                    *((shape.tokens + 21, 8, 8, 4) if shape.prefills else (4, 4, 4, 0))
                )
            captured = padded and self.planner.can_capture(shape)
            step = self.buffer.stage(batch, shape, self.buffer.views(shape)[1])
            step.plan = self.planner.plan(step, captured)
            padding = self.draw(shape.tokens - sum(counts), sum(self.widths))
            q, k, v, rotation = self.split(
                torch.cat([self.rows[i][s] for i, s in spans] + [padding])
            )

            in_use = {
                p
                for w in batch
                for p in w.sequence.pages[w.start // PAGE : (w.end - 1) // PAGE + 1]
            }
            others = [
                p for p in range(len(self.cache) - 65, len(self.cache) - 1) if p not in in_use
            ]
            before = self.cache[others].view(torch.uint8)
            out = self.op(
                q, k, v, self.cache, step, self.case.options, self.sinks, *self.norms, rotation
            )[0]
            assert torch.equal(self.cache[others].view(torch.uint8), before)
            assert out.isfinite().all()
            for (i, span), found in zip(
                spans, out[: sum(counts)].split([counts[i] for i in order]), strict=True
            ):
                assert relative_error(found, expected[i][span]) < tolerance, (counts, i)
                done[i] = span.stop


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_plain_torch(backend, name):
    Harness(backend, CASES[name], torch.device("cpu"), torch.float32).run(padded=False)


@pytest.mark.parametrize("name", CASES)
def test_triton(kernel_device, half, name):
    Harness("triton", CASES[name], kernel_device, half).run(padded=False)


@pytest.mark.parametrize("name", ["long_window", "head_24"])
def test_triton_in_float32_on_padded_steps(kernel_device, name):
    Harness("triton", CASES[name], kernel_device, torch.float32).run(padded=True)


needs_flashinfer = pytest.mark.skipif(
    importlib.util.find_spec("flashinfer") is None, reason="needs the flashinfer extra"
)


@pytest.mark.gpu
@needs_flashinfer
@pytest.mark.parametrize(
    "name", [n for n, case in CASES.items() if case.head_dim in (64, 128, 256)]
)
def test_flashinfer(name):
    Harness("flashinfer", CASES[name], torch.device("cuda"), torch.bfloat16).run(padded=False)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", pytest.param("flashinfer", marks=needs_flashinfer)])
def test_the_highest_pages_of_a_pool_beyond_32_bit_offsets(backend):
    pages = 2**32 // (2 * 2 * PAGE * 64) + 64
    device = torch.device("cuda")
    Harness(backend, CASES["plain"], device, torch.bfloat16, pages, pages - 64).run(padded=False)


def test_chunks_split_into_causal_sequences():
    harness = Harness("reference", CASES["chunk"], torch.device("cpu"), torch.float32)

    def causal_on_split_chunks(q, k, v, cache, step, options, *others):
        step.host = split_chunks(step.host, options.chunk, PAGE)
        step.device = step.device._replace(pages=torch.from_numpy(step.host.pages))
        return ops.paged_attention(q, k, v, cache, step, options._replace(chunk=None), *others)

    harness.op = causal_on_split_chunks
    harness.run(padded=False)


def test_sinks_take_probability_and_add_no_value():
    q = k = torch.zeros(1, 1, 1, 4)
    sink = torch.tensor([math.log(3)])
    out = ops.attention(q, k, torch.ones(1, 1, 1, 4), AttentionOptions(1.0), sink)
    assert torch.allclose(out, torch.tensor(0.25))
