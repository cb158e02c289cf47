"""A linear layer with one weight for each expert: the form in which export finds experts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.registry import Arguments, custom_op

Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _fake(args: Arguments) -> Tensor:
    width = args["weight"].shape[2 if args["transposed"] else 1]
    return args["x"].new_empty((args["ids"].numel(), width))


@custom_op(fake=_fake, syncs=True)
def expert_linear(
    x: Tensor, ids: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> Tensor:
    """One row of output for each entry of `ids` [tokens, top_k], from that expert's weight.

    `x` has a row for each token or for each entry. `weight` is [experts, outputs, inputs], or
    with `transposed` [experts, inputs, outputs].
    """
    return grouped_by_expert(x, ids, weight.mT if transposed else weight, bias, F.linear)


def grouped_by_expert(
    x: Tensor, ids: Tensor, weight: Tensor, bias: Tensor | None, multiply: Multiply
) -> Tensor:
    chosen, order = ids.flatten().sort()
    experts, counts = (column.tolist() for column in chosen.unique_consecutive(return_counts=True))
    groups = x[order // (len(order) // len(x))].split(counts)
    products = [
        multiply(rows, weight[expert], None if bias is None else bias[expert])
        for expert, rows in zip(experts, groups, strict=True)
    ]
    return torch.cat(products)[order.argsort()]
