"""The shapes of the steps that a deployed model prepares for."""

import functools
import math
from collections.abc import Callable

import torch
from torch.fx import GraphModule

from autodeploy.config import Config
from autodeploy.custom_ops.step import StepShape
from autodeploy.graph.nodes import is_symbolic, is_view, value
from autodeploy.runtime.scheduler import MAX_SCORED_ROWS

GRAPH_PREFILLS = 8  # each possible prefill costs a graph's attention kernel some idle programs
SHORT_PROMPT = 64  # a large graph takes as many prefills of this length as fill it
FREE_PADDING = 512  # tokens
WORK_PER_LAUNCH = 4e10  # weights times tokens that an H100 multiplies while an op is launched
FAST_GENERATIONS = (9, 10)  # of GPUs, by compute capability, for which that holds


def largest_shape(config: Config) -> StepShape:
    sequences = min(config.max_batch_size, config.max_num_tokens)
    return StepShape(config.max_num_tokens, sequences, sequences, 1, MAX_SCORED_ROWS)


def graph_shapes(module: GraphModule, config: Config) -> list[StepShape]:
    """Decode steps by batch size, then steps with prefills by token count, smallest first."""
    largest, graphs = largest_shape(config), config.cuda_graph_config
    shapes = [
        StepShape(size, size, size, 0)
        for size in sorted({min(size, largest.sequences) for size in graphs.batch_sizes})
    ]
    counts = {min(tokens, largest.tokens) for tokens in graphs.token_counts}
    if counts:
        wanted = range(max(counts) + 1, launch_bound(module, config) + 1)
        counts.update(tokens for tokens in _halvings(largest.tokens) if tokens in wanted)
    for tokens in sorted(counts):
        sequences = min(tokens, largest.sequences)
        prefills = min(sequences, max(GRAPH_PREFILLS, tokens // SHORT_PROMPT))
        shapes.append(StepShape(tokens, sequences, sequences, prefills, padded=True))
    return shapes


def launch_bound(module: GraphModule, config: Config) -> int:
    """The most tokens for which a step is known to take longer to launch op by op than to run."""
    generation, _ = module.meta["capability"] or (0, 0)
    if generation not in FAST_GENERATIONS or config.dtype == "float32" or config.world_size > 1:
        return 0
    recipes = (node.meta["recipe"] for node in module.graph.find_nodes(op="get_attr"))
    # An int32 holds eight 4-bit codes.
    weights = sum(math.prod(r.shape) * (8 if r.dtype == torch.int32 else 1) for r in recipes)
    calls = sum(not is_view(node) for node in module.graph.nodes)
    return int(calls * WORK_PER_LAUNCH / weights)


def fits(exact: StepShape, graph: StepShape, free_up_to: int) -> bool:
    """Whether a step can run in this graph, and loses less to padding than it gains.

    Any padding is worth it in a graph of at most `free_up_to` tokens.
    """
    padding = graph.tokens - exact.tokens
    cheap = graph.tokens <= free_up_to or padding <= max(FREE_PADDING, graph.tokens // 8)
    return padding >= 0 and (cheap or not graph.padded) and graph.prefills >= exact.prefills


def prompt_shapes(config: Config) -> list[StepShape]:
    """One prompt, of each size for which kernels may choose other tiles."""
    return [StepShape(max(2, tokens), 1, 0, 1) for tokens in _halvings(config.max_num_tokens)]


def _halvings(tokens: int) -> list[int]:
    return [tokens >> times for times in range(tokens.bit_length())]


def sizes_in(module: GraphModule, tokens: int, rows: int) -> Callable[[int | torch.SymInt], int]:
    """Evaluates the graph's sizes for a step with this many tokens and rows of logits."""
    _, positions, logit_rows, *_ = module.graph.find_nodes(op="placeholder")
    symbols = {
        value(positions).shape[1].node.expr: tokens,
        value(logit_rows).shape[0].node.expr: rows,
    }
    evaluate = functools.cache(lambda expression: int(expression.subs(symbols)))
    return lambda size: evaluate(size.node.expr) if is_symbolic(size) else int(size)
