"""Ops on a weight itself, and how plain torch multiplies by a quantized one."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.registry import Arguments, custom_op, triton_implementation
from autodeploy.formats import Matrix, Quantized
from autodeploy.formats.quantized import take_rows

Multiply = Callable[[Tensor, Matrix, Tensor | None], Tensor]


def multiply(x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`. Only the weights are quantized, never `x`."""
    if not isinstance(weight, Quantized):
        return F.linear(x, weight, bias)
    y = torch.cat([F.linear(x, block.dequantize()) for block in weight.row_blocks()], -1)
    return y if bias is None else y + bias


def dense(weight: Matrix) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight


def kernel_objection(weight: Matrix, reorders: bool = False) -> str | None:
    """Why our kernels cannot read this weight. One that `reorders` its input takes any order."""
    if not isinstance(weight, Quantized):
        return None
    if weight.shape[-1] % 16 or (weight.format.group or 0) % 16:
        return "it reads quantized rows and groups in multiples of 16"
    if weight.order is not None and not reorders:
        return "it reads groups of neighbouring columns, and these are reordered (`desc_act`)"
    return None


def _check(args: Arguments) -> str | None:
    return kernel_objection(next(iter(args.values())))


@custom_op(
    triton_implementation("kernels.rows", _check),
    fake=lambda args: (w := args["weight"]).codes.new_empty(w.shape, dtype=w.dtype),
)
def dequantize(weight: Quantized) -> Tensor:
    """For an op that cannot take the weight as it is. The copy lasts one step."""
    return weight.dequantize()


def _fake_rows(args: Arguments) -> Tensor:
    table, ids = args.values()
    return ids.new_empty((*ids.shape, table.shape[1]), dtype=table.dtype)


@custom_op(triton_implementation("kernels.rows", _check), fake=_fake_rows, syncs=True)
def lookup(table: Matrix, ids: Tensor) -> Tensor:
    """An embedding whose table is quantized, or in host memory."""
    if not isinstance(table, Quantized):
        return table[ids.to(table.device)].to(ids.device)
    rows = take_rows(table, ids.flatten().to(table.codes.device)).dequantize()
    return rows.view(*ids.shape, -1).to(ids.device)
