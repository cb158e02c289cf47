"""Experts that take the experts interface's arguments, but loop over the chosen ones themselves.

Such a loop cannot be traced. It is run instead on one token with no data, once for each expert,
and what it computes is written down as a formula. Tracing then sees the same for all experts.
"""

import inspect
import itertools
import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autodeploy.export.hooks import expert_site, mix_experts

SIGNATURE = ["hidden_states", "top_k_index", "top_k_weights"]
SAME_VALUES = {"view", "_unsafe_view", "unsqueeze", "squeeze", "_to_copy", "alias", "detach"}
MAX_EXPERTS = 4096


class Matrix(NamedTuple):
    """A matrix [inputs, outputs] inside a parameter."""

    parameter: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Formulas(TorchDispatchMode):
    """Describes each tensor without data as nested tuples, such as ("silu", "x")."""

    def __init__(self, inputs: dict[str, Tensor], parameters: dict[str, Tensor]) -> None:
        super().__init__()
        self.of: dict[Tensor, Any] = {tensor: name for name, tensor in inputs.items()}
        self._parameters = {tensor: name for name, tensor in parameters.items()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        mixed = name == "index_add_" and args[0].is_meta  # it would object to indices with data
        result = args[0] if mixed else op(*args, **(kwargs or {}))
        given = tree_leaves((args, kwargs or {}))
        tensors = [x for x in given if isinstance(x, Tensor) and x.is_meta]
        if tensors and tensors[0] in self._parameters and op.is_view:
            self._parameters[result] = self._parameters[tensors[0]]
        elif tensors and name == "split":
            self.of |= {part: ("part", i, self._describe(args[0])) for i, part in enumerate(result)}
        elif tensors and (name in SAME_VALUES or (name == "index" and self._is_input(args[0]))):
            self.of[result] = self._describe(tensors[0])
        elif tensors:
            scalars = [x for x in given if isinstance(x, float | str)]
            self.of[result] = (name.rstrip("_"), *map(self._describe, tensors), *scalars)
        return result

    def _is_input(self, x: Tensor) -> bool:
        return isinstance(self.of.get(x), str)

    def _describe(self, x: Tensor) -> Any:
        if x in self._parameters:
            return Matrix(self._parameters[x], tuple(x.shape), x.stride(), int(x.storage_offset()))
        return self.of[x]


def replace_expert_loops(model: Any) -> None:
    """A loop that is not understood stays, for tracing to refuse."""
    known: dict[str, Any] = {}  # layers repeat
    for module in model.modules():
        if not hasattr(module, "has_gate") and _takes_choices(type(module)):
            hidden = model.config.get_text_config().hidden_size
            shapes = [(name, p.shape) for name, p in module.named_parameters()]
            key = repr((module, shapes, [x for x in vars(module).values() if type(x) is int]))
            if key not in known:
                known[key] = _understand(module, hidden)
            if known[key] is not None:
                module.forward = partial(_experts, module, *known[key])


def _takes_choices(kind: type[nn.Module]) -> bool:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code is not None and list(code.co_varnames[1 : code.co_argcount]) == SIGNATURE


def _formula(module: nn.Module, hidden: int, expert: int) -> Any:
    """What one expert's output is, before it is weighted. Past the last expert this raises."""
    x, weights = torch.empty(1, hidden, device="meta"), torch.empty(1, 2, device="meta")
    parameters = {n: torch.empty(p.shape, device="meta") for n, p in module.named_parameters()}
    with Formulas({"x": x, "weights": weights}, parameters) as formulas:
        out = torch.func.functional_call(
            module, parameters, (x, torch.full((1, 2), expert), weights)
        )
    match formulas.of[out]:
        case ("index_add", ("zeros_like", "x"), ("mul", output, "weights")):
            return output
    return None


def _understand(module: nn.Module, hidden: int) -> tuple[Any, ...] | None:
    """Expert 0's matrices, the number of gated MLPs, and whether identities follow them."""
    formulas = []
    for expert in range(MAX_EXPERTS):
        try:
            formulas.append(_formula(module, hidden, expert))
        except Exception:  # the model's own code
            break
    experts = [_matrices(f) for f in itertools.takewhile(lambda f: f != "x", formulas)]
    rest = formulas[len(experts) :]
    if not experts or not all(experts) or set(rest) - {"x"}:
        return None
    down = experts[0][-1]
    if module.get_parameter(down.parameter).numel() != len(experts) * math.prod(down.shape):
        return None  # the loop failed before its last expert
    for index, matrices in enumerate(experts):
        if matrices != [m._replace(offset=index * math.prod(m.shape)) for m in experts[0]]:
            return None
    return experts[0], len(experts), bool(rest)


def _matrices(formula: Any) -> list[Matrix]:
    """The gate and up, apart or as one, and then down; or none if it is not a gated MLP."""
    match formula:
        case ("mm", ("mul", ("silu", ("mm", "x", gate)), ("mm", "x", up)), down):
            matrices = [gate, up, down]
        case ("mm", ("mul", ("silu", ("part", 0, both)), ("part", 1, same)), down) if both == same:
            matrices = [both[-1], down] if both[:2] == ("mm", "x") else []
            matrices = matrices if matrices and both[-1].shape[1] == 2 * down.shape[0] else []
        case _:
            return []
    dense = (
        isinstance(m, Matrix) and m.strides in ((m.shape[1], 1), (1, m.shape[0])) for m in matrices
    )
    return matrices if all(dense) else []


def _experts(
    module: nn.Module, matrices: list[Matrix], count: int, identities: bool,
    hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor,
) -> Tensor:  # fmt: skip
    def stacked(matrix: Matrix) -> Tensor:
        """[experts, outputs, inputs]"""
        parameter, (inputs, outputs) = module.get_parameter(matrix.parameter), matrix.shape
        if matrix.strides == (1, inputs):
            return parameter.view(-1, outputs, inputs)[:count]
        return parameter.view(-1, inputs, outputs)[:count].mT

    x, ids, weights = hidden_states.reshape(-1, hidden_states.shape[-1]), top_k_index, top_k_weights
    if identities:
        passed = (weights * (ids >= count)).sum(-1, keepdim=True)
        ids, weights = ids.clamp(max=count - 1), weights * (ids < count)
    *ups, down = map(stacked, matrices)
    gate, up = expert_site(x, ids, torch.cat(ups, 1), None, False).chunk(2, -1)
    y = mix_experts(expert_site(F.silu(gate) * up, ids, down, None, False), weights).to(x.dtype)
    return (y + (x * passed).to(x.dtype) if identities else y).view(hidden_states.shape)
