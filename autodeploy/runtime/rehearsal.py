"""Calling a graph's kernels on tensors that hold no data, so that all compile at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from autodeploy.config import Config
from autodeploy.custom_ops.block_table import tables_of
from autodeploy.custom_ops.pick_tokens import Draw
from autodeploy.custom_ops.step import Step, StepShape
from autodeploy.graph.nodes import fake_arguments, value
from autodeploy.runtime.shapes import graph_shapes, prompt_shapes, sizes_in
from autodeploy.runtime.states import States
from autodeploy.runtime.step_buffer import StepBuffer

META = torch.device("meta")


@contextmanager
def compiling_kernels(module: GraphModule, config: Config, device: torch.device) -> Iterator[None]:
    """While the block runs, other threads compile the kernels that steps will launch.

    The few that only some requests need, such as for penalties, compile on first use.
    """
    if device.type != "cuda" or not (nodes := _distinct_calls(module)):
        yield
        return
    from autodeploy.custom_ops.kernels.launch import compiling_ahead  # these import Triton
    from autodeploy.custom_ops.kernels.sampling import pick_tokens

    def rehearse() -> None:
        for shape in (*graph_shapes(module, config), *prompt_shapes(config)):
            _rehearse_step(module, config, nodes, shape)
        logits = value(module.graph.output_node().all_input_nodes[0])
        row = _without_data(sizes_in(module, 1, 1), logits)[0]
        pick_tokens(row, Draw(row.float(), row.long()), row.long())

    with compiling_ahead(rehearse):
        yield


def _distinct_calls(module: GraphModule) -> list[Node]:
    """One of each kind of call to our own kernels. Layers repeat, so there are few."""

    def layout(x: Any) -> Any:
        return (x.dtype, x.shape, x.stride(), x.storage_offset()) if isinstance(x, Tensor) else x

    kinds = {
        (node.target, repr(map_aggregate(fake_arguments(node), layout))): node
        for node in module.graph.nodes
        if "implementation" in node.meta and node.meta["implementation"].rehearses
    }
    return list(kinds.values())


def _rehearse_step(
    module: GraphModule, config: Config, nodes: list[Node], shape: StepShape
) -> None:
    step = _empty_step(module, config, shape)
    stand_in = partial(_without_data, sizes_in(module, shape.tokens, shape.sequences))
    for node in nodes:
        arguments = dict(map_aggregate(fake_arguments(node), stand_in))
        if "step" in arguments:
            arguments["step"] = step
        if (state := arguments.get("state")) is not None:  # the graph knows only one slot
            arguments["state"] = state.new_empty(config.max_batch_size + 1, *state.shape[1:])
        assert callable(node.target)
        node.target(**arguments)


def _without_data(size: Callable[[Any], int], x: Any) -> Any:
    """Strides and offsets are kept, since Triton compiles for their alignment."""
    if not isinstance(x, Tensor):
        return x
    storage = torch.empty(1 << 48, dtype=x.dtype, device=META)
    shape, strides = [*map(size, x.shape)], [*map(size, x.stride())]
    return storage.as_strided(shape, strides, size(x.storage_offset()))


def _empty_step(module: GraphModule, config: Config, shape: StepShape) -> Step:
    size, backend = config.kv_cache_config.tokens_per_block, module.meta["attention_backend"]
    packed = tuple(table.packed for table in tables_of(module.meta))
    buffer = StepBuffer(shape, shape.sequences, 0, size, META, packed)
    step = buffer.stage([], shape, buffer.views(shape)[1])
    States([], config.max_batch_size, META).stage([], step)
    for table in (step, *step.others) if backend.rehearses else ():
        planner = backend.load().Planner([], size, config.max_batch_size, META)
        table.plan = planner.plan(table, captured=True)
    return step
