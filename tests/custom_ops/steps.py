"""Driving a paged op through prefills, mixed steps and decodes, on scattered pages."""

import importlib.util
import random
from array import array

import numpy as np
import pytest
import torch

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.backends import BACKENDS
from autodeploy.custom_ops.step import StepShape
from autodeploy.runtime.sequence import Sampling, Sequence, Work
from autodeploy.runtime.step_buffer import StepBuffer, shape_of
from tests.models import relative_error

PAGE, PAGES = 4, 64
STEPS = [(150, 7, 1), (9, 1, 7), (1, 1, 0), (1, 1, 1)]  # new tokens of three sequences
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}

needs_flashinfer = pytest.mark.skipif(
    importlib.util.find_spec("flashinfer") is None, reason="needs the flashinfer extra"
)


def check_steps(backend, site, device, width, paged, whole, padded=False, first_page=0):
    """`paged(module, rows, cache, step)` must give what `whole(rows)` gives for each sequence.

    A token's inputs are one row of `width` values, for the callers to slice.
    """
    module = next(b for b in BACKENDS if b.name == backend.replace("reference", "torch")).load()
    planner = module.Planner([site], PAGE, 8, device)
    end = first_page + PAGES
    buffer = StepBuffer(StepShape(256, 8, 8, 1), 256, end, PAGE, device)
    cache = torch.empty(end + 1, *site.page_shape(PAGE), dtype=site.cache_dtype, device=device)
    cache[first_page:] = torch.nan

    def draw(count):
        return torch.randn(count, width, device=device).to(site.dtype)

    free = [
        *random.Random(0).sample(range(first_page + 1, end - 1), PAGES - 2),
        first_page,
        end - 1,
    ]
    sequences, inputs = [], []
    for length in map(sum, zip(*STEPS, strict=True)):
        sequences.append(Sequence(np.zeros(length), length + 1, Sampling()))
        sequences[-1].pages = array("q", (free.pop() for _ in range(-(-length // PAGE))))
        inputs.append(draw(length))
    expected = [whole(rows.float())[0] for rows in inputs]

    done = np.zeros(3, int)
    for counts in STEPS:
        order = sorted(np.flatnonzero(counts), key=counts.__getitem__)
        spans = {i: slice(int(done[i]), int(done[i] + counts[i])) for i in order}
        batch = [Work(sequences[i], s.start, s.stop, True, range(0)) for i, s in spans.items()]
        for (
            sequence,
            start,
            *_,
        ) in batch:  # pages that have been passed give way to the scratch page
            passed = site.options.first_visible(np.array(start)) // PAGE
            sequence.pages[:passed] = array("q", [end] * passed)
        cache[end] = torch.nan
        shape = shape_of(batch)
        if padded:
            mixed = StepShape(shape.tokens + 21, 8, 8, 4, padded=True)
            shape = mixed if shape.prefills else StepShape(4, 4, 4, 0)
        step = buffer.stage(batch, shape, buffer.views(shape)[1])
        step.plan = planner.plan(step, captured=padded)
        rows = torch.cat(
            [inputs[i][s] for i, s in spans.items()] + [draw(shape.tokens - sum(counts))]
        )

        untouched = sorted(set(range(first_page, end)) - set(step.host.cache_slots // PAGE))
        before = cache[untouched].view(torch.uint8)
        out = paged(ops if backend == "reference" else module, rows, cache, step)[0]
        assert torch.equal(cache[untouched].view(torch.uint8), before)
        assert out.isfinite().all()
        for (i, span), start in zip(spans.items(), step.host.query_starts, strict=False):
            error = relative_error(out[start : start + counts[i]], expected[i][span])
            assert error < TOLERANCE[site.dtype], (counts, i)
        done += counts
