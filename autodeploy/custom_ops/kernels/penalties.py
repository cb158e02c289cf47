"""`penalise`: mark the tokens that each row has seen, then go over the logits once."""

import torch
import triton.language as tl
from torch import Tensor

from autodeploy.custom_ops.kernels.launch import kernel
from autodeploy.custom_ops.kernels.layout import blocks, unit_stride
from autodeploy.custom_ops.penalise import History

BLOCK = 1024


@kernel()
def mark_kernel(tokens, in_flight, spans, marks, stride, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """A mark is twice the token's count in the output, plus 1 if it is in the prompt."""
    row = tl.program_id(0).to(tl.int64)
    places = tl.load(spans + 3 * row) + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    valid, in_prompt = places < tl.load(spans + 3 * row + 2), places < tl.load(spans + 3 * row + 1)
    ids = tl.load(tokens + places, valid, other=0)
    ids = tl.where(ids < 0, tl.load(in_flight + (-1 - ids) * stride, ids < 0, other=0), ids)
    tl.atomic_or(marks + row * VOCAB + ids, 1, in_prompt, sem="relaxed")
    tl.atomic_add(marks + row * VOCAB + ids, 2, valid & ~in_prompt, sem="relaxed")


@kernel()
def penalty_kernel(logits, marks, penalties, out, stride, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * stride + columns, columns < VOCAB).to(tl.float32)
    mark = tl.load(marks + row * VOCAB + columns, columns < VOCAB, other=0)
    repetition, presence = tl.load(penalties + 3 * row), tl.load(penalties + 3 * row + 1)
    x = tl.where(mark > 0, tl.where(x > 0, x / repetition, x * repetition), x)
    x -= tl.where(mark > 1, presence + tl.load(penalties + 3 * row + 2) * (mark // 2), 0.0)
    tl.store(out + row * VOCAB + columns, x, columns < VOCAB)


def penalise(logits: Tensor, history: History, penalties: Tensor) -> Tensor:
    logits, (rows, vocab) = unit_stride(logits), logits.shape
    marks = logits.new_zeros(logits.shape, dtype=torch.int32)
    out = logits.new_empty(logits.shape, dtype=torch.float32)
    mark_kernel[(rows, blocks(history.longest, BLOCK))](
        history.tokens, history.in_flight, history.spans, marks, history.in_flight.stride(0),
        vocab, BLOCK,
    )  # fmt: skip
    penalty_kernel[(rows, blocks(vocab, BLOCK))](
        logits, marks, penalties, out, logits.stride(0), vocab, BLOCK
    )
    return out
