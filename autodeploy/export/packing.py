"""The check that tokens of several requests may share one forward pass.

That holds if every op but SEQUENCE_OPS treats each token alone. Numeric tests miss too many
models that do not, so the check is static, and an op that it does not know is refused.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from autodeploy.custom_ops import (
    attention,
    causal_conv,
    expert_linear,
    is_long,
    recent,
    recurrence,
    sparse_attention,
    sparse_indices,
)
from autodeploy.export.refusal import refuse
from autodeploy.graph.nodes import (
    fake_arguments,
    is_pointwise,
    is_symbolic,
    op_name,
    tensors,
    token_axis,
    value,
)

# These are told where each request starts.
SEQUENCE_OPS = (attention, causal_conv, recent, recurrence, sparse_attention, sparse_indices)

RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}
RESHAPES |= {"view_as", "reshape_as"}
CASTS = {"to", "_to_copy", "type_as"}
COPIES = {"alias", "clone", "contiguous", "detach", "dropout", "lift_fresh_copy"}
FILLS = {"zeros", "ones", "full", "new_zeros", "new_ones", "new_full", "new_empty"}
FILLS |= {"expand", "broadcast_to"}

# Token-wise as long as the result keeps exactly one token axis, which is checked for every op.
TOKEN_WISE = CASTS | COPIES | FILLS | {
    "transpose", "permute", "t", "mT", "stack", "getitem", "expand_as", "zeros_like", "ones_like",
    "full_like", "copy", "where", "masked_fill", "rsub", "floor_divide", "__and__", "__or__",
    "multiply", "gelu", "silu", "relu", "softplus", "polar", "view_as_real", "view_as_complex",
    "embedding", "linear", "addmm", "mm", "bmm", "matmul", "einsum", "outer",
    "fill", "zero", "one_hot", "layer_norm", "rms_norm",
}  # fmt: skip

# Token-wise unless `dim` names the token axis.
ALONG_DIM = {
    "mean", "sum", "var", "std", "amax", "amin", "max", "min", "argmax", "any", "all", "cumsum",
    "softmax", "log_softmax", "_softmax", "logsumexp", "linalg_vector_norm", "topk", "sort", "glu",
    "slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "cat", "flip",
    "concat", "concatenate", "cummax", "norm",
    "roll", "repeat_interleave", "slice_scatter", "select_scatter",
}  # fmt: skip


def check_packing(module: GraphModule) -> None:
    tokens = value(module.graph.find_nodes(op="placeholder")[1]).shape[1].node.expr
    for node in module.graph.nodes:
        if node.op == "call_function" and (cause := _objection(node, tokens)):
            raise refuse(node, f"`{op_name(node)}` {cause}, so requests cannot share a step")


def _objection(node: Node, tokens: Any) -> str | None:
    name, outputs = op_name(node), tensors(node.meta.get("val"))
    if not outputs:  # arithmetic on sizes is judged where it is used
        return "reads a tensor's value on the host" if name in ("item", "equal") else None
    for output in outputs:
        sizes = [size.node.expr for size in output.shape if is_symbolic(size)]
        if len(sizes) > 1:
            return "relates every token to every other outside attention"
        if sizes and sizes[0] != tokens and not (sizes[0] / tokens).is_Integer:
            return "gives a size that is not a multiple of the number of tokens"
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and (
        fake_arguments(node).get("train", True)
    ):
        return "draws random numbers"

    given = [value(source) for source in node.all_input_nodes]
    if any(map(is_symbolic, given)) and (
        name not in RESHAPES | FILLS or is_symbolic(fake_arguments(node).get("fill_value"))
    ):
        return "uses the number of tokens as a value"
    inputs = [x for x in tensors(given) if token_axis(x) is not None]
    if not inputs or name in FILLS or node.target in (*SEQUENCE_OPS, expert_linear, is_long):
        return None
    if any(token_axis(output) is None for output in outputs):
        return "reduces over tokens or picks among them"
    if name in ("gather", "index_select") and token_axis(fake_arguments(node)["self"]) is None:
        looks_up = fake_arguments(node)["dim"] % outputs[0].ndim == token_axis(outputs[0])
        return None if looks_up else "works along the tokens"
    if name in ("gather", "scatter"):  # the index must line up with the tokens of the others
        args, x = fake_arguments(node), outputs[0]
        aligned = all(token_axis(t) == token_axis(x) for t in tensors(list(args.values())))
        along = args["dim"] % x.ndim == token_axis(x)
        return None if aligned and not along else "works along the tokens"
    if name in ("einsum", "embedding"):
        return "combines tokens with each other" if _crosses_tokens(node, outputs[0]) else None
    if name in RESHAPES:
        return None if _outer(inputs[0]) == _outer(outputs[0]) else "folds tokens into another axis"
    if name in TOKEN_WISE or is_pointwise(node):
        return None
    return _axis_objection(name, fake_arguments(node), inputs)


def _crosses_tokens(node: Node, output: Tensor) -> bool:
    if op_name(node) == "embedding":
        return token_axis(fake_arguments(node)["weight"]) is not None
    equation, operands, _ = fake_arguments(node).values()
    subscripts = re.split(",|->", equation.replace(" ", ""))
    if "." in equation or "->" not in equation:  # implicit axes: allow one per-token operand
        return sum(token_axis(x) is not None for x in operands) > 1
    pairs = zip(subscripts, map(token_axis, (*operands, output)), strict=True)
    return len({letters[axis] for letters, axis in pairs if axis is not None}) > 1


def _axis_objection(name: str, args: dict[str, Any], inputs: list[Tensor]) -> str | None:
    x = next(iter(args.values()))
    if name == "index":
        axes = [axis for axis, index in enumerate(args["indices"]) if index is not None]
    elif name == "repeat":
        axes = [axis for axis in range(-x.ndim, 0) if args["repeats"][axis] != 1]
    elif name in ("pad", "constant_pad_nd"):
        axes = [-1 - index // 2 for index, amount in enumerate(args["pad"]) if amount]
    elif name in ALONG_DIM:
        x, axes = inputs[0], tree_leaves(args.get("dim", args.get("dims")))
        axes = list(range(x.ndim)) if axes in ([], [None]) else axes
    else:
        return "is not known to treat each token alone"
    return "works along the tokens" if token_axis(x) in [axis % x.ndim for axis in axes] else None


def _outer(tensor: Tensor) -> int:
    return math.prod(tensor.shape[: token_axis(tensor)])
