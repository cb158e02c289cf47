"""Running the graph for a batch: from a CUDA graph if one fits, and otherwise op by op."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from autodeploy.config import Config
from autodeploy.custom_ops.backends import long_prompts
from autodeploy.custom_ops.backends.planner import BasePlanner
from autodeploy.custom_ops.block_table import page_sites, tables_of
from autodeploy.custom_ops.step import Paging, Step, StepShape
from autodeploy.progress import progress
from autodeploy.runtime.memory import MemoryPlan
from autodeploy.runtime.sequence import Sampling, Sequence, Work
from autodeploy.runtime.shapes import fits, graph_shapes, largest_shape, launch_bound
from autodeploy.runtime.states import LongRequests, States
from autodeploy.runtime.step_buffer import Inputs, StepBuffer, shape_of


def _allocate_caches(
    meta: dict[str, Any], pages: int, size: int, device: torch.device
) -> list[Tensor]:
    """Each attention site's view of the pool. The extra page is scratch for padding."""
    pool = [
        torch.empty((pages + 1, *site.page_shape(size)), dtype=site.cache_dtype, device=device)
        for site in page_sites(meta)
    ]
    caches = {}
    for table in tables_of(meta):
        for place, index in enumerate(table.caches):
            site, cache = meta["attention_sites"][index], pool[place // table.packed]
            if (cache.shape[1:], cache.dtype) != (site.page_shape(size), site.cache_dtype):
                rows = cache.view(-1).view(site.cache_dtype).view(-1, *site.page_shape(size))
                cache = rows[place % table.packed :]  # and its table counts in steps of `packed`
            caches[index] = cache
    return [caches[index] for index in sorted(caches)]


class NoAttention(BasePlanner):
    def can_capture(self, shape: StepShape) -> bool:
        return True

    def plan(self, step: Step, captured: bool) -> None:
        return None


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    paging: list[Paging[Tensor]]
    logits: Tensor


class Runner:
    """Owns one deployed model's caches, states, step buffer and CUDA graphs."""

    def __init__(
        self, module: GraphModule, config: Config, memory: MemoryPlan, device: torch.device
    ) -> None:
        self.module, self._config, pages = module, config, memory.pages
        self._run_graph: Callable[..., Tensor] = module.forward
        sites, size = module.meta["attention_sites"], config.kv_cache_config.tokens_per_block
        tables = tables_of(module.meta)
        self.caches = _allocate_caches(module.meta, pages, size, device)
        planner = module.meta["attention_backend"].load().Planner if sites else NoAttention
        first, *others = ([sites[cache] for cache in table.caches] for table in tables)
        self._planners: list[BasePlanner] = [planner(first, size, config.max_batch_size, device)]
        self._planners += map(self._planners[0].beside, others)
        self._scratch_page = pages
        self.states: list[Tensor] = []
        self._extras: list[States | LongRequests] = []
        self._memories = [self.caches]  # the graph's last inputs
        if state_sites := module.meta.get("state_sites"):
            recurrent = not all(site.per_token for site in state_sites)
            if recurrent and config.kv_cache_config.enable_block_reuse:
                raise ValueError("recurrent layers need the settings that `MemoryPlan.fit` gives")
            states = States(state_sites, config.max_batch_size, device, pages, size)
            self.states = states.tensors
            self._extras.append(states)
            self._memories.append(self.states)
        if long_after := module.meta.get("long_after"):
            self._extras.append(LongRequests(long_after, config.max_num_tokens, device))
        largest = largest_shape(config)
        longest = min(memory.tokens, memory.max_seq_len)
        max_pages = largest.sequences * -(-longest // size)
        self.buffer = StepBuffer(
            largest, max_pages, pages, size, device, tuple(t.packed for t in tables)
        )
        self._longest_prompt = min(config.max_num_tokens, longest)
        self.graphs: dict[StepShape, Captured] = {}
        self._launch_bound = launch_bound(module, config)
        # torch hands out streams in turn from a small pool for each priority. Taking few, and
        # these two from different pools, keeps one model's work out of another's capture.
        on_gpu = device.type == "cuda"
        self._side_stream = torch.cuda.Stream(priority=-1) if on_gpu else None
        self._capture_stream = torch.cuda.Stream() if on_gpu else None

    def run(self, batch: list[Work]) -> Tensor:
        """Logits for each sequence's last token, then for the scored ones. Nothing is awaited."""
        shape = self.shape_for(batch)
        if (captured := self.graphs.get(shape)) is None:
            return self.run_eagerly(batch, shape)
        self._prepare(batch, shape, captured.paging, captured=True)
        captured.graph.replay()
        return captured.logits[: len(batch)]

    def shape_for(self, batch: list[Work]) -> StepShape:
        """That of the smallest CUDA graph that fits, or else the batch's own."""
        exact, longest = shape_of(batch), batch[-1]
        if exact.prompt_rows or long_prompts.is_long_prompt(longest.start, longest.end):
            return exact
        return next((s for s in self.graphs if fits(exact, s, self._launch_bound)), exact)

    def run_eagerly(self, batch: list[Work], shape: StepShape) -> Tensor:
        inputs, paging = self.buffer.views(shape)
        return self._forward(inputs, self._prepare(batch, shape, paging, captured=False))

    @contextmanager
    def interpreted_by(self, interpreter: Interpreter) -> Iterator[None]:
        """Meanwhile, steps run node by node and without CUDA graphs. Enter and leave it idle."""
        usual = self._run_graph, self.graphs
        self._run_graph, self.graphs = interpreter.run, {}
        try:
            yield
        finally:
            self._run_graph, self.graphs = usual

    def warm_up(self) -> None:
        """Start the libraries and capture the graphs, on steps that touch only the scratch page."""
        shapes = graph_shapes(self.module, self._config) if self.module.meta["cuda_graphs"] else []
        shapes = [shape for shape in shapes if self._planners[0].can_capture(shape)]
        pool = torch.cuda.graph_pool_handle()
        with progress("Capturing CUDA graphs", len(shapes)) as advance:
            batch = self._scratch_prompt(self._longest_prompt)
            self.run_eagerly(batch, shape_of(batch))
            graphs = {}
            for shape in sorted(shapes, reverse=True):  # smaller graphs reuse the larger's memory
                graphs[shape] = self._capture(shape, pool)
                advance(1)
        self.graphs = {shape: graphs[shape] for shape in shapes}

    def _scratch_prompt(self, length: int) -> list[Work]:
        sequence = Sequence(np.zeros(length), length + 1, Sampling())
        sequence.pages.extend([self._scratch_page] * length * len(self._planners))
        sequence.slot = self._config.max_batch_size  # the spare
        return [Work(sequence, 0, length, True, range(0))]

    def _capture(self, shape: StepShape, pool: "torch.cuda._POOL_HANDLE") -> Captured:
        inputs, paging = self.buffer.views(shape)
        step = self._prepare([], shape, paging, captured=True)
        self._forward(inputs, step)  # compiling is not allowed during capture
        graph = torch.cuda.CUDAGraph()
        # "thread_local" leaves other deployed models free to run meanwhile.
        with torch.cuda.graph(graph, pool, self._capture_stream, capture_error_mode="thread_local"):
            logits = self._forward(inputs, step)
        return Captured(graph, paging, logits)

    def _prepare(
        self, batch: list[Work], shape: StepShape, paging: list[Paging[Tensor]], captured: bool
    ) -> Step:
        step = self.buffer.stage(batch, shape, paging)
        for extra in self._extras:
            extra.stage(batch, step)
        for planner, table in zip(self._planners, (step, *step.others), strict=True):
            table.plan = planner.plan(table, captured)
        step.side_stream = self._side_stream
        return step

    def _forward(self, inputs: Inputs[Tensor], step: Step) -> Tensor:
        input_ids = self.buffer.memory.index_select(0, inputs.token_sources)
        rows = inputs.logit_rows if step.shape.prefills or step.shape.prompt_rows else None
        positions = inputs.positions[None]
        # Leaving the context restores the stream if a step fails on the side stream.
        with torch.cuda.stream(torch.cuda.current_stream()) if input_ids.is_cuda else nullcontext():
            return self._run_graph(input_ids[None], positions, rows, step, *self._memories)[0]
