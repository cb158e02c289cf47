"""The memory plan: what the weights and a largest step need, and so how large the cache can be."""

import math
from dataclasses import dataclass

import psutil
import torch
from torch.fx import GraphModule, Node

from autodeploy.config import Config
from autodeploy.custom_ops.block_table import (
    most_blocks,
    most_pages,
    page_sites,
    tables_of,
    token_bytes,
)
from autodeploy.errors import ConfigError
from autodeploy.graph.nodes import tensors, value
from autodeploy.runtime.sampler import sampler_bytes
from autodeploy.runtime.shapes import graph_shapes, largest_shape, sizes_in

CPU_CACHE_BYTES = 2 << 30  # a CPU's memory is shared with everything else
TEMPORARIES = 3  # a fused op may hold twice its result in scratch memory


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes."""

    available: int
    weights: int
    working: int  # activations, logits, sampling and CUDA graphs
    page: int  # of all the layers of one block table together
    pages: int
    tokens_per_block: int
    slot: int = 0  # one request's recurrent state
    slots: int = 0
    spans: tuple[int | None, ...] = (None,)  # the most pages a sequence holds in each block table
    max_seq_len: int = 0

    def fit(self, config: Config) -> Config:
        """The settings to serve with. A cached page says nothing of the state after its tokens."""
        if not self.slot:
            return config
        cache = config.kv_cache_config.model_copy(update={"enable_block_reuse": False})
        return config.model_copy(update={"kv_cache_config": cache, "max_batch_size": self.slots})

    @property
    def tokens(self) -> int:
        """The longest sequence that the cache holds."""
        size = self.tokens_per_block
        limit = max(self.pages, -(-self.max_seq_len // size))
        return most_blocks(self.spans, self.pages, limit) * size

    def __str__(self) -> str:
        states = f", recurrent state {_gib(self.slots * self.slot)} ({self.slots} requests)"
        holds = f"{self.pages // len(self.spans) * self.tokens_per_block} tokens"
        if any(self.spans):
            holds += f" in every layer, or one sequence of {min(self.tokens, self.max_seq_len)}"
        return (
            f"{_gib(self.available)} available: weights {_gib(self.weights)}, working memory "
            f"{_gib(self.working)}, KV cache {_gib(self.pages * self.page)} ({holds})"
        ) + (states if self.slot else "")


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def available_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def plan_memory(
    module: GraphModule, config: Config, max_seq_len: int, device: torch.device, available: int
) -> MemoryPlan:
    """Plan from shapes alone, so that a model that cannot fit is refused before it loads."""
    cache = config.kv_cache_config
    size = cache.tokens_per_block
    recipes = (node.meta["recipe"] for node in module.graph.find_nodes(op="get_attr"))
    weights = sum(recipe.nbytes for recipe in recipes if not recipe.on_host)
    working = _working_bytes(module, config, device)
    page = size * sum(map(token_bytes, page_sites(module.meta)))
    spans = tuple(table.span(config.max_num_tokens, size) for table in tables_of(module.meta))
    blocks = -(-max_seq_len // size)
    if len(spans) > 1:  # in the step buffer, each further table has an entry for every block
        entries = most_blocks(spans, available // page, blocks) * largest_shape(config).sequences
        working += (len(spans) - 1) * entries * torch.int64.itemsize
    free = int((available - weights - working) * cache.free_gpu_memory_fraction)
    one_sequence = most_pages(spans, blocks)
    needed = one_sequence if config.max_seq_len else len(spans)  # unset, it yields to the memory

    states = module.meta.get("state_sites", ())
    page += size * sum(site.nbytes for site in states if site.per_token)
    slot, slots = sum(site.nbytes for site in states if not site.per_token), 0
    if slot:  # states leave half of the memory to pages, and so may lower the batch size
        share = min(free // 2, free - (needed + 1) * page) if page else free
        share = min(share, CPU_CACHE_BYTES) if device.type == "cpu" else share
        slots = max(1, min(config.max_batch_size, share // slot - 1))
        free -= (slots + 1) * slot
    wanted = (slots or config.max_batch_size) * one_sequence
    fitting = free // page - 1 if page else wanted * (free >= 0)
    if cache.max_tokens is not None:
        wanted = -(-cache.max_tokens // size) * len(spans)
    elif device.type == "cpu" and page:
        wanted = min(wanted, max(CPU_CACHE_BYTES // page, needed))
    pages = max(0, min(wanted, fitting))
    plan = MemoryPlan(
        available, weights, working, page, pages, size, slot, slots, spans, max_seq_len
    )
    if fitting < min(needed, wanted):
        advice = f"max_seq_len {plan.tokens} would fit" if plan.tokens else "no length would fit"
        raise ConfigError(
            f"the model and one sequence of {max_seq_len} tokens ({_gib(one_sequence * page)}) "
            f"do not fit on {device}. {plan}; {advice}. Lower max_num_tokens and max_batch_size "
            "to need less working memory"
        )
    return plan


def _working_bytes(module: GraphModule, config: Config, device: torch.device) -> int:
    logits = value(module.graph.output_node().all_input_nodes[0])
    shape = largest_shape(config)
    total = TEMPORARIES * _peak_bytes(module, shape.tokens, shape.sequences + shape.prompt_rows)
    if device.type == "cuda" and (shapes := graph_shapes(module, config)):  # each keeps its logits
        total += TEMPORARIES * _peak_bytes(module, max(s.tokens for s in shapes), 0)
        total += sum(s.sequences for s in shapes) * logits.shape[-1] * logits.dtype.itemsize
    return total + sampler_bytes(config.max_batch_size, logits.shape[-1])


def _peak_bytes(module: GraphModule, tokens: int, rows: int) -> int:
    """The most that the results of nodes hold at once. Views count as copies."""
    size = sizes_in(module, tokens, rows)

    def nbytes(tensor: torch.Tensor) -> int:
        return math.prod(map(size, tensor.shape)) * tensor.dtype.itemsize

    live: dict[Node, int] = {}
    peak = 0
    for node in reversed(module.graph.nodes):  # going backwards, a value is born at its last use
        for source in node.all_input_nodes:
            if source.op == "call_function" and source not in live:
                live[source] = sum(map(nbytes, tensors(value(source))))
        per_token, fixed = node.meta.get("scratch", (0, 0))
        peak = max(peak, sum(live.values()) + tokens * per_token + fixed)
        live.pop(node, None)
    return peak
