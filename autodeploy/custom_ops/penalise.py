"""Repetition, presence and frequency penalties."""

from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import custom_op, triton_implementation


class History(NamedTuple):
    """The tokens that each row of logits has seen."""

    tokens: Tensor  # all rows', end to end. An entry `~i` stands for `in_flight[i]`
    in_flight: Tensor  # tokens that the host does not know yet
    spans: Tensor  # [rows, 3] where a row's prompt starts, its output starts, and that ends
    longest: int


@custom_op(triton_implementation("kernels.penalties"), fake=lambda args: args["logits"].float())
def penalise(logits: Tensor, history: History, penalties: Tensor) -> Tensor:
    """A float32 copy, after `penalties` [rows, 3]: repetition, presence and frequency.

    Repetition counts the prompt and the output; the others count only the output.
    """
    tokens = history.tokens
    tokens = torch.where(tokens < 0, history.in_flight[(~tokens).clamp(min=0)], tokens)
    out = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for row, span, settings in zip(out, history.spans.tolist(), penalties.tolist(), strict=True):
        (start, output_start, end), (repetition, presence, frequency) = span, settings
        seen = row[tokens[start:end]]
        row[tokens[start:end]] = torch.where(seen > 0, seen / repetition, seen * repetition)
        written, counts = tokens[output_start:end].unique(return_counts=True)
        row[written] -= presence + frequency * counts
    return out
