"""`recurrence`: a kernel that goes token by token, and one that takes prefills in chunks.

Chunks need one decay for a whole head, as in Mamba-2 and the gated delta rule. Mamba and the Kimi
delta rule prefill in the first kernel, with the state held in registers.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.chain import chained, release_next, wait_for_previous
from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import as_rows, blocks, power_of_two
from autodeploy.custom_ops.kernels.segments import find_block
from autodeploy.custom_ops.kernels.states import locate, new_output, step_arguments
from autodeploy.custom_ops.recurrence import UNIT_EPS, Decay, Delta
from autodeploy.custom_ops.step import Step


@triton.jit
def load_float(base, offsets, mask, DEFAULT: tl.constexpr):
    """An optional operand, which is DEFAULT if absent."""
    if base is None:
        values = tl.full(offsets.shape, DEFAULT, tl.float32)
    else:
        values = tl.load(base + offsets, mask, other=0.0).to(tl.float32)
    return values


@triton.jit
def step_size(dt, SOFTPLUS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr):
    if SOFTPLUS:
        dt = tl.maximum(dt, 0.0) + tl.log(1 + tl.exp(-tl.abs(dt)))
    if LOW is not None:
        dt = tl.where(dt < LOW, LOW, dt)
    if HIGH is not None:
        dt = tl.where(dt > HIGH, HIGH, dt)
    return dt


@triton.jit
def inverse_length(rows, UNIT_EPS: tl.constexpr):
    """What scales each row to length 1, as a column. An UNIT_EPS of None leaves them alone."""
    if UNIT_EPS is None:
        factors = tl.full([rows.shape[0], 1], 1.0, tl.float32)
    else:
        rows = rows.to(tl.float32)
        factors = tl.rsqrt(tl.sum(rows * rows, 1) + UNIT_EPS)[:, None]
    return factors


@kernel()
def scan_kernel(
    q, k, v, dt, beta, q_stride, k_stride, v_stride, dt_stride, beta_stride,
    rate, bias, skip, out, state, query_starts, lengths, slots,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    SOFTPLUS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    UNIT_EPS: tl.constexpr, SIGMOID: tl.constexpr, Q_SCALE: tl.constexpr, BLOCK_K: tl.constexpr,
    DT_WIDTH: tl.constexpr, RATE_WIDTH: tl.constexpr, ROWS: tl.constexpr, DECODES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows of one group's matrices, for one sequence."""
    GROUP_ROWS: tl.constexpr = HEADS // GROUPS * V
    release_next(PDL)
    first, count, slot, continues = locate(query_starts, lengths, slots, tl.program_id(2))
    if DECODES:
        if count != 1:
            wait_for_previous(PDL)
            return
        count = 1

    group, start = tl.program_id(1), tl.program_id(0) * ROWS
    within, dims = start + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_K)[None, :]
    rows, real = group * GROUP_ROWS + within, within < GROUP_ROWS
    if V % ROWS == 0:  # they are all of one head
        heads = (group * GROUP_ROWS + start) // V + tl.zeros([1, 1], tl.int32)
    else:
        heads = tl.minimum(rows // V, HEADS - 1)
    dt_at, rate_at = heads, heads
    if DT_WIDTH > 1:
        dt_at = heads * K + tl.minimum(dims, K - 1)
    if RATE_WIDTH > 1:
        rate_at = heads * K + tl.minimum(dims, K - 1)
    rates = load_float(rate, rate_at, heads < HEADS, 1.0)
    biases = load_float(bias, dt_at, heads < HEADS, 0.0)
    skips = load_float(skip, heads, heads < HEADS, 0.0)
    pointers = state + slot * (HEADS * V * K) + (rows * K + dims)
    matrix = tl.load(pointers, real & (dims < K) & continues, other=0.0)
    wait_for_previous(PDL)

    for index in range(count):
        token = first + index
        query = load_float(q + token * q_stride, group * K + dims, dims < K, 0.0)
        key = load_float(k + token * k_stride, group * K + dims, dims < K, 0.0)
        values = load_float(v + token * v_stride, rows, real, 0.0)
        sizes = tl.load(dt + token * dt_stride + dt_at).to(tl.float32)
        sizes = step_size(sizes + biases, SOFTPLUS, LOW, HIGH)
        matrix *= tl.exp(sizes * rates)
        if beta is None:
            u = sizes * values
        else:
            query *= inverse_length(query, UNIT_EPS) * Q_SCALE
            key *= inverse_length(key, UNIT_EPS)
            strength = tl.load(beta + token * beta_stride + heads).to(tl.float32)
            if SIGMOID:
                strength = tl.sigmoid(strength)
            u = strength * (values - tl.sum(matrix * key, 1)[:, None])
        matrix += u * key
        y = tl.sum(matrix * query, 1)[:, None] + skips * values
        tl.store(out + token * (HEADS * V) + rows, y, real)
    tl.store(pointers, matrix, real & (dims < K))


@triton.jit
def product(a, b, DTYPE: tl.constexpr):
    return tl.dot(a.to(DTYPE), b.to(DTYPE), input_precision="ieee")


@triton.jit
def invert(lower, i, j, LOG2_SIZE: tl.constexpr, PRECISION: tl.constexpr):
    """The inverse of I + `lower`, by substitution in blocks that double. A series is unstable."""
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, LOG2_SIZE):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        corners = tl.dot(corners, inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, corners, input_precision=PRECISION)
    return inverse


@kernel("sequence_count")
def chunk_scan_kernel(
    q, k, v, dt, beta, q_stride, k_stride, v_stride, dt_stride, beta_stride,
    rate, bias, skip, out, state, query_starts, lengths, slots,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    SOFTPLUS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    UNIT_EPS: tl.constexpr, SIGMOID: tl.constexpr, Q_SCALE: tl.constexpr, BLOCK_K: tl.constexpr,
    sequence_count, BLOCK_V: tl.constexpr, LOG2_CHUNK: tl.constexpr, SEQUENCES: tl.constexpr,
    PRECISION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_V rows of one head's matrix, transposed, for one prefill."""
    CHUNK: tl.constexpr = 1 << LOG2_CHUNK
    DTYPE: tl.constexpr = out.dtype.element_ty
    release_next(PDL)
    sequence, _ = find_block(query_starts, sequence_count, tl.program_id(2), 2, 1, 2**24, SEQUENCES)
    if sequence >= sequence_count:
        wait_for_previous(PDL)
        return

    first, count, slot, continues = locate(query_starts, lengths, slots, sequence)
    head, columns = tl.program_id(1), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    dims, order = tl.arange(0, BLOCK_K), tl.arange(0, CHUNK)
    i, j, heads = order[:, None], order[None, :], head + tl.zeros([1], tl.int32)
    key_at, value_at = head // (HEADS // GROUPS) * K + dims[None, :], head * V + columns
    rates = load_float(rate, heads, heads < HEADS, 1.0)
    biases = load_float(bias, heads, heads < HEADS, 0.0)
    skips = load_float(skip, heads, heads < HEADS, 0.0)
    pointers = state + slot * (HEADS * V * K) + (value_at * K + dims[:, None])
    owned = (dims[:, None] < K) & (columns < V)
    matrix = tl.load(pointers, owned & continues, other=0.0)
    wait_for_previous(PDL)

    for start in range(0, count, CHUNK):
        token, real = first + start, start + order < count
        key_mask, value_mask = real[:, None] & (dims[None, :] < K), real[:, None] & (columns < V)
        queries = tl.load(q + token * q_stride + (i * q_stride + key_at), key_mask, other=0.0)
        keys = tl.load(k + token * k_stride + (i * k_stride + key_at), key_mask, other=0.0)
        values = load_float(v + token * v_stride, i * v_stride + value_at, value_mask, 0.0)
        sizes = load_float(dt + token * dt_stride, order * dt_stride + head, real, 0.0)
        sizes = tl.where(real, step_size(sizes + biases, SOFTPLUS, LOW, HIGH), 0.0)
        logs = tl.cumsum(sizes * rates, 0)  # of the decay since the chunk began
        total = tl.sum(tl.where(order == CHUNK - 1, logs, 0.0))
        between = tl.exp(tl.where(i >= j, logs[:, None] - logs[None, :], -float("inf")))
        since = tl.exp(logs)[:, None]

        # Scaling keys and queries to length 1 is applied to products, so they are rounded once.
        if beta is None:
            u = sizes[:, None] * values
        else:
            strength = load_float(beta + token * beta_stride, order * beta_stride + head, real, 0.0)
            if SIGMOID:
                strength = tl.where(real, tl.sigmoid(strength), 0.0)
            scales = inverse_length(keys, UNIT_EPS)
            overlaps = product(keys, tl.trans(keys), DTYPE) * scales * tl.trans(scales)
            lower = tl.where(i > j, strength[:, None] * overlaps * between, 0.0)
            errors = strength[:, None] * (values - since * scales * product(keys, matrix, DTYPE))
            inverse = invert(lower, i, j, LOG2_CHUNK, PRECISION)
            u = tl.dot(inverse, errors, input_precision=PRECISION) * scales
        y = since * product(queries, matrix, DTYPE)
        y += product(product(queries, tl.trans(keys), DTYPE) * between, u, DTYPE)
        y = y * (inverse_length(queries, UNIT_EPS) * Q_SCALE) + skips[None, :] * values
        tl.store(out + token * (HEADS * V) + (i * (HEADS * V) + value_at), y, value_mask)
        u *= tl.exp(total - logs)[:, None]
        matrix = matrix * tl.exp(total) + product(tl.trans(keys), u, DTYPE)
    tl.store(pointers, matrix, owned)


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, dt: Tensor, decay: Decay,
    delta: Delta | None = None, skip: Tensor | None = None, *, state: Tensor, step: Step,
    pdl: bool = False,
) -> Tensor:  # fmt: skip
    out, pdl = new_output(v, step, pdl)
    shape, (groups, key_dim), (heads, value_dim) = step.shape, k.shape[2:], v.shape[2:]
    rows = [x if x is None else as_rows(x.flatten(2)) for x in (q, k, v, dt, delta and delta.beta)]
    weights = [x if x is None else x.contiguous() for x in (decay.rate, decay.bias, skip)]
    block_k = max(16, power_of_two(key_dim))
    common = (
        *rows, *(0 if x is None else x.stride(0) for x in rows),
        *weights, out, state, *step_arguments(step), heads, groups, key_dim, value_dim,
        decay.softplus, *(x if math.isfinite(x) else None for x in (decay.low, decay.high)),
        UNIT_EPS if delta and delta.unit else None, bool(delta and delta.sigmoid),
        key_dim**-0.5 if delta else 1.0, block_k,
    )  # fmt: skip
    widths = dt.shape[3], 1 if decay.rate is None else decay.rate.shape[1]
    chunked = bool(shape.prefills) and widths == (1, 1)
    if chunked:
        block_v = 16 if value_dim <= 16 else 32
        log2_chunk, stages = (4, 2) if delta else (5, 1)  # the most that fits in registers
        chunk_scan_kernel[(blocks(value_dim, block_v), heads, shape.prefills)](
            *common, shape.sequences, block_v, log2_chunk, power_of_two(len(state) - 1),
            "ieee" if v.element_size() > 2 else "tf32",
            num_stages=stages, **chained(pdl),
        )  # fmt: skip
    if sequences := shape.decodes if chunked else shape.sequences:
        block = min(32, 2048 // block_k)
        scan_kernel[(blocks(heads // groups * value_dim, block), groups, sequences)](
            *common, *widths, block, chunked or not shape.prefills, **chained(pdl)
        )
    return out
