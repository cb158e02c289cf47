"""Running torch.export, and lifting its result into a functional graph with recipes."""

import dataclasses
import functools
import inspect
import traceback
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.traceback import preserve_node_meta, set_stack_trace
from torch.overrides import TorchFunctionMode

from autodeploy.checkpoint.recipes import Constant, Recipe, Stored
from autodeploy.errors import UnsupportedModelError
from autodeploy.export.length_guards import LengthGuards
from autodeploy.export.mutations import make_functional
from autodeploy.export.refusal import refuse, refuse_failure
from autodeploy.export.stand_ins import stand_ins
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import is_model_code, value
from autodeploy.graph.tidy import tidy

INPUTS = ("input_ids", "position_ids", "logit_rows")
EXAMPLE_TOKENS = 7


class Shortcuts(TorchFunctionMode):
    """Spares torch.export a fifth of its work."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled and args == (torch.is_grad_enabled(),):
            return None  # export would split the whole graph here, and join it again
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code.co_name == "forward" and is_model_code(frame.f_code.co_filename):
                # Left without one, each node would have the whole stack formatted for it.
                set_stack_trace(_formatted(frame.f_code.co_filename, line))
                break
        return func(*args, **(kwargs or {}))


@functools.cache
def _formatted(file: str, line: int) -> list[str]:
    return traceback.format_list([traceback.FrameSummary(file, line, "forward")])


class Logits(nn.Module):
    """One request's forward pass, as transformers runs it given nothing but the ids.

    The model makes its own positions, which `packing` later replaces with `position_ids`.
    """

    def __init__(self, model: nn.Module, guards: LengthGuards) -> None:
        super().__init__()
        self.model, self._watch = model, guards.watch

    def forward(self, input_ids: Tensor, position_ids: Tensor, logit_rows: Tensor) -> Tensor:
        self._watch(input_ids.shape[1])  # type: ignore[arg-type]
        try:
            with preserve_node_meta(), Shortcuts():
                return self.model(input_ids=input_ids, use_cache=False, return_dict=True).logits
        except Exception as error:  # left as it is, it would make torch print the graph so far
            raise refuse_failure(self.model, error) from error


def _example() -> tuple[Tensor, ...]:
    ids = torch.zeros(1, EXAMPLE_TOKENS, dtype=torch.long)
    return ids, ids.clone(), torch.zeros(3, dtype=torch.long)


def fake_inputs(max_seq_len: int) -> list[Tensor]:
    """Values for INPUTS with the symbolic sizes that tracing gives them."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    inputs: list[Tensor] = [mode.from_tensor(x) for x in _example()]
    torch._check(inputs[0].shape[1] <= max(max_seq_len, EXAMPLE_TOKENS))
    return inputs


def trace(model: nn.Module, max_seq_len: int) -> ExportedProgram:
    max_tokens = max(max_seq_len, EXAMPLE_TOKENS)
    tokens = Dim("tokens", min=2, max=max_tokens)
    shapes = {1: tokens}, {1: tokens}, {0: Dim("rows")}
    guards = LengthGuards(model, max_tokens)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), stand_ins(model):
        try:
            wrapper = Logits(model, guards)
            program = torch.export.export(wrapper, _example(), dynamic_shapes=shapes, strict=False)
            return make_functional(program)
        except UnsupportedModelError:
            raise
        except Exception as error:
            raise guards.refusal or refuse_failure(model, error) from error


def lift(program: ExportedProgram) -> GraphModule:
    """The program as a graph of INPUTS, whose weights are recipes under the model's own names."""
    signature = program.graph_signature
    if len(signature.output_specs) > 1:
        changed = program.graph.output_node().all_input_nodes[0]
        raise refuse(changed, "the forward pass changes the model's own state")
    graph = Graph()
    graph.output(graph.graph_copy(program.graph, {})[0])  # type: ignore[index]
    module = GraphModule(nn.Module(), graph)
    tidy(module)  # assertions have no users, and go with the dead code

    edit = Editor(module)
    lifted = graph.find_nodes(op="placeholder")[: -len(INPUTS)]
    first: dict[Recipe, Recipe] = {}  # each layer may hold its own copy of a constant
    for node, spec in zip(lifted, signature.input_specs, strict=False):
        if node.users:
            recipe = _recipe(program, str(spec.target), node)
            if isinstance(recipe, Constant):
                recipe = first.setdefault(dataclasses.replace(recipe, name=""), recipe)
            node.replace_all_uses_with(edit.weight(recipe))
    for node in lifted:
        graph.erase_node(node)
    return module


def _recipe(program: ExportedProgram, target: str, node: Node) -> Recipe:
    name = target.removeprefix("model.")
    if target in program.state_dict:
        return Stored(name, tuple(value(node).shape), value(node).dtype)
    constant = program.constants[target]
    if type(constant) is not Tensor or constant.is_meta or constant.isnan().any():
        cause = f"neither the checkpoint nor the model's initialisation gives {name} a value"
        raise refuse(next(iter(node.users)), cause)
    return Constant.of(name, constant)
