"""The convolution and the recurrence in steps, against their references on whole sequences."""

import importlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.step import StateSite, StepShape
from autodeploy.runtime.sequence import Sampling, Sequence, Work
from autodeploy.runtime.states import States
from autodeploy.runtime.step_buffer import StepBuffer, shape_of
from tests.custom_ops.steps import TOLERANCE
from tests.models import relative_error

STEPS = [(37, 2, 1), (3, 1, 7), (1, 1, 0), (1, 1, 1)]  # new tokens of three sequences
SLOTS = [3, 0, 2]


def kernel(module, name=None):
    return getattr(
        importlib.import_module(f"autodeploy.custom_ops.kernels.{module}"), name or module
    )


def check_steps(reference, op, arguments, site, inputs, padded):
    """`arguments(rows)` slices an op's inputs from [1, tokens, width]. States start as NaN."""
    device, dtype = inputs[0].device, inputs[0].dtype
    expected = [reference(*arguments(rows[None].float()))[0] for rows in inputs]
    buffer, states = (
        StepBuffer(StepShape(64, 4, 4, 1), 64, 0, 64, device),
        States([site], 4, device),
    )
    state = states.tensors[0].fill_(torch.nan)
    sequences = [Sequence(np.zeros(len(rows)), 64, Sampling()) for rows in inputs]
    for sequence, slot in zip(sequences, SLOTS, strict=True):
        sequence.slot = slot
        sequence.pages.append(0)

    done = np.zeros(3, int)
    for counts in STEPS:
        order = sorted(np.flatnonzero(counts), key=counts.__getitem__)
        spans = {i: slice(int(done[i]), int(done[i] + counts[i])) for i in order}
        batch = [Work(sequences[i], s.start, s.stop, True, range(0)) for i, s in spans.items()]
        shape = shape_of(batch)
        if padded:
            mixed = StepShape(shape.tokens + 5, 4, 4, 3, padded=True)
            shape = mixed if shape.prefills else StepShape(4, 4, 4, 0)
        step = buffer.stage(batch, shape, buffer.views(shape)[1])
        states.stage(batch, step)
        rows = [inputs[i][s] for i, s in spans.items()] + [inputs[0][: shape.tokens - sum(counts)]]

        idle = sorted({0, 1, 2, 3} - {SLOTS[i] for i in order})
        before = state[idle].view(torch.uint8)
        out = op(*arguments(torch.cat(rows)[None]), state=state, step=step)[0]
        assert torch.equal(state[idle].view(torch.uint8), before)
        assert out.isfinite().all()
        for (i, span), start in zip(spans.items(), step.host.query_starts, strict=False):
            error = relative_error(out[start : start + counts[i]], expected[i][span])
            assert error < TOLERANCE[dtype], (counts, i)
        done += counts


def draw(width, device, dtype):
    return [torch.randn(sum(n), width, device=device).to(dtype) for n in zip(*STEPS, strict=True)]


@pytest.mark.parametrize(
    ("width", "dilation", "activation", "padded"),
    [(4, 1, "silu", False), (3, 1, None, True), (4, 7, None, False)],
)
def test_causal_conv(kernel_device, half, width, dilation, activation, padded):
    dtype = half if padded else torch.float32
    weight, bias = (torch.randn(s, device=kernel_device).to(dtype) for s in ((70, width), 70))
    bias = bias if activation else None
    inputs, history = draw(75, kernel_device, dtype), (width - 1) * dilation

    def arguments(rows):
        return rows[..., 5:], weight, bias, activation, dilation

    x = inputs[0][None, :, 5:].double().mT
    expected = F.conv1d(F.pad(x, (history, 0)), weight[:, None].double(), None, 1, 0, dilation, 70)
    found = ops.causal_conv(x.mT.float(), weight, None, None, dilation)
    assert relative_error(found, expected.mT) < 1e-6
    for op in (ops.causal_conv, kernel("causal_conv")):
        check_steps(ops.causal_conv, op, arguments, StateSite((history, 70), dtype), inputs, padded)


LAYERS = {  # groups, heads, key_dim, value_dim, and the widths of dt and of the rate
    "mamba": (1, 40, 12, 1, 1, 12),
    "mamba2": (2, 4, 16, 24, 1, 1),
    "gated": (1, 2, 24, 64, 1, 1),
    "kimi": (2, 2, 16, 32, 16, 1),
}
FULL_SIZE = {"mamba2": (8, 64, 128, 64, 1, 1), "gated": (16, 32, 128, 128, 1, 1)}


def check_recurrence(kind, sizes, device, dtype, padded, alike_keys=False):
    groups, heads, key_dim, value_dim, dt_width, rate_width = sizes
    widths = [groups * key_dim] * 2 + [heads * value_dim, heads * dt_width, heads]
    rate = -torch.rand(heads, rate_width, device=device) * (0.001 if alike_keys else 0.3)
    bias, skip = (torch.randn(s, device=device) for s in ((heads, dt_width), heads))

    def arguments(rows):
        *parts, beta = rows.split(widths, -1)
        counts = groups, groups, heads, heads
        parts = [part.unflatten(-1, (n, -1)) for part, n in zip(parts, counts, strict=True)]
        if kind.startswith("mamba"):
            return *parts, ops.Decay(rate, bias, True, 0.1, 1.5), None, skip
        return *parts, ops.Decay(rate, bias, True), ops.Delta(beta, True, True), None

    inputs = draw(sum(widths), device, dtype)
    for rows in inputs if alike_keys else ():
        rows[:, widths[0] : 2 * widths[0]] += 30
        rows[:, -heads:] += 5
    site = StateSite((heads, value_dim, key_dim), torch.float32)
    for op in (ops.recurrence, kernel("recurrence")):
        check_steps(ops.recurrence, op, arguments, site, inputs, padded)


@pytest.mark.parametrize("kind", LAYERS)
def test_recurrence(kernel_device, kind):
    check_recurrence(kind, LAYERS[kind], kernel_device, torch.float32, padded=kind in "mamba gated")


@pytest.mark.parametrize("kind", ["mamba2", "gated"])
def test_chunks_in_16_bits(kernel_device, half, kind):
    sizes = (FULL_SIZE if kernel_device.type == "cuda" else LAYERS)[kind]
    check_recurrence(kind, sizes, kernel_device, half, padded=kind == "mamba2")


def test_a_chunk_of_nearly_equal_keys_stays_accurate(kernel_device):
    check_recurrence("gated", LAYERS["gated"], kernel_device, torch.float32, False, alike_keys=True)


@pytest.mark.parametrize(
    ("group", "weights", "sigmoid", "gate_first"),
    [(24, 24, False, False), (24, 72, False, True), (72, 72, True, False)],
)
def test_gated_rms_norm(kernel_device, half, group, weights, sigmoid, gate_first):
    x, gate = torch.randn(1, 3, 144, device=kernel_device).to(half).chunk(2, -1)
    norm = ops.Norm(torch.randn(weights, device=kernel_device).to(half), 0.1, 0.0, half, half)
    arguments = x, gate, norm, group, sigmoid, gate_first
    found = kernel("gated_norm", "gated_rms_norm")(*arguments)
    assert relative_error(found, ops.gated_rms_norm(*arguments)) < TOLERANCE[half]
