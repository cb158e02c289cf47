"""Adding nodes to a graph, with their shapes and their origin."""

import operator
import re
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.checkpoint.recipes import Recipe
from autodeploy.custom_ops.registry import OPS
from autodeploy.graph.nodes import REQUIRED, arguments, bind, defaults, static_shape, value

aten = torch.ops.aten


class Editor:
    """Inserts nodes before `anchor`, attributing them to the same line of the model."""

    def __init__(self, module: GraphModule) -> None:
        self.module, self.graph = module, module.graph
        self.anchor: Node = self.graph.output_node()
        self._weights = {n.meta["recipe"]: n for n in self.graph.find_nodes(op="get_attr")}
        self._first_input = self.graph.find_nodes(op="placeholder")[0]
        self._inferred: dict[tuple[object, str], Any] = {}
        self._layouts: dict[Hashable, int] = {}

    def at(self, anchor: Node) -> "Editor":
        self.anchor = anchor
        return self

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        if target in OPS:
            named, usual = bind(target, args, kwargs), defaults(target)
            args = tuple(named[name] for name in usual if usual[name] is REQUIRED)
            kwargs = {
                name: named[name]
                for name, default in usual.items()
                if default is not REQUIRED and named[name] is not default
            }
        result = self.infer(target, args, kwargs)
        with self.graph.inserting_before(self.anchor):
            node = self.graph.call_function(target, args, kwargs)
        for key in ("nn_module_stack", "stack_trace"):
            if key in self.anchor.meta:
                node.meta[key] = self.anchor.meta[key]
        node.meta["val"] = result
        return node

    def infer(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call's fake result. Like calls share one, since symbolic sizes make each slow."""
        if target is operator.getitem:
            return target(*map_arg(args, value))
        key = target, repr(map_arg((args, kwargs), self._layout))
        if key not in self._inferred:
            args, kwargs = map_arg((args, kwargs), value)
            if target in OPS:
                self._inferred[key] = OPS[target].fake(bind(target, args, kwargs))
            else:
                # Composite ops need the dispatcher for symbolic sizes, and factories the mode.
                mode = value(self._first_input).fake_mode
                with enable_python_dispatcher(), mode, torch.autocast("cpu", enabled=False):
                    self._inferred[key] = target(*args, **kwargs)
        return self._inferred[key]

    def _layout(self, node: Node) -> str:
        """A name that nodes share if no op can tell their results apart."""
        layout: Hashable = node
        if isinstance(x := value(node), torch.Tensor):
            layout = x.dtype, x.device, *map(_expression, (*x.shape, *x.stride()))
        elif isinstance(x, torch.SymInt):
            layout = _expression(x)
        return f"%{self._layouts.setdefault(layout, len(self._layouts))}"

    def amend(self, node: Node, **changes: Any) -> Node:
        """A new call of the same custom op, with some arguments changed."""
        assert callable(node.target)
        return self.call(node.target, **arguments(node) | changes)

    def repeat(self, node: Node, swap: Callable[[Node], Any]) -> Node:
        """A new call of the same op, on what `swap` gives for each of its inputs."""
        assert callable(node.target)
        args, kwargs = map_arg((node.args, node.kwargs), swap)
        return self.call(node.target, *args, **kwargs)

    def item(self, node: Node, index: int) -> Node:
        return self.call(operator.getitem, node, index)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self.call(aten.to.dtype, node, dtype)

    def reshape(self, node: Node, shape: list[int]) -> Node:
        """`shape` has -1 for the token axis. Reshapes in a row become one, or none."""
        while node.target is aten.reshape.default:
            node = node.all_input_nodes[0]
        if static_shape(value(node)) == shape:
            return node
        return self.call(aten.reshape.default, node, shape)

    def weight(self, recipe: Recipe) -> Node:
        """The node for this recipe. Until weights load, its attribute is a meta tensor."""
        if recipe in self._weights and not self._weights[recipe]._erased:
            return self._weights[recipe]
        name = re.sub(r"\W|^(?=\d)", "_", recipe.label)
        while hasattr(self.module, name):
            name += "_"
        with self.graph.inserting_after(self.graph.find_nodes(op="placeholder")[-1]):
            return self.attach(self.graph.create_node("get_attr", name), recipe)

    def attach(self, node: Node, recipe: Recipe) -> Node:
        """Make a bare `get_attr` node the weight of this recipe."""
        shape, dtype = recipe.shape, recipe.dtype
        self.module.register_buffer(
            str(node.target), torch.empty(shape, dtype=dtype, device="meta")
        )
        example = self.infer(aten.empty.memory_format, (shape,), {"dtype": dtype, "device": "cpu"})
        node.meta |= {"recipe": recipe, "val": example}
        self._weights[recipe] = node
        return node

    def replace(self, old: Node, new: Node) -> None:
        """Give `old`'s users to `new`, and erase whatever only `old` needed."""
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
        dead = [old]
        while dead:
            node = dead.pop()
            if not node.users and not node._erased and node.op != "placeholder":
                dead += node.all_input_nodes
                self.graph.erase_node(node)


def _expression(size: int | torch.SymInt) -> Hashable:
    return size.node.expr if isinstance(size, torch.SymInt) else size
