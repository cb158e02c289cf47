"""A linear layer with one weight for each expert: the form in which export finds experts."""

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import Arguments, custom_op
from autodeploy.custom_ops.weights import Multiply, multiply
from autodeploy.formats import Matrix
from autodeploy.formats.quantized import take_expert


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
    return grouped_by_expert(ids, multiply)(x, weight.mT if transposed else weight, bias)


def grouped_by_expert(ids: Tensor, multiply: Multiply) -> Multiply:
    """`expert_linear` for these choices, which are sorted once however often it is called."""
    chosen, order = ids.flatten().sort()
    experts, counts = (column.tolist() for column in chosen.unique_consecutive(return_counts=True))
    places = order.argsort()

    def product(x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        groups = x[order // (len(order) // len(x))].split(counts)
        products = [
            multiply(rows, take_expert(weight, expert), None if bias is None else bias[expert])
            for expert, rows in zip(experts, groups, strict=True)
        ]
        return torch.cat(products)[places]

    return product
