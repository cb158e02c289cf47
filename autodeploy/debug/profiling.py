"""`profile`: where one step's time goes, and what each pass is worth."""

import gc
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import BaseModel, Field
from torch.fx import Node

from autodeploy.config import Config, Layers
from autodeploy.config.layers import Source
from autodeploy.debug.builds import variant, with_layers
from autodeploy.debug.explanation import Explanation, explain_build
from autodeploy.debug.ops import backend_of
from autodeploy.debug.page import render_page
from autodeploy.debug.requests import Script, Stepper, room_for
from autodeploy.debug.text import size, table
from autodeploy.debug.timeline import Span, perfetto_trace, record_steps
from autodeploy.debug.traffic import Traffic
from autodeploy.deploy import Build, Model
from autodeploy.errors import AutoDeployError, ConfigError
from autodeploy.graph.listing import type_of
from autodeploy.graph.nodes import op_name, origin, recipe
from autodeploy.llm import LLM
from autodeploy.progress import progress
from autodeploy.runtime.sequence import Work
from autodeploy.runtime.transfer import on_device
from autodeploy.transforms import Pipeline
from autodeploy.transforms.report import any_layer

ROUNDS, ROUND_SECONDS = 7, 0.05
COLUMNS = "op", "backend", "module", "weight", "calls", "ms", "share", "us/call", "B/call", "GB/s"


@dataclass
class OpTime:
    """The calls of one op at one place of every layer. Figures are for all of them together."""

    op: str
    backend: str
    module: str
    weight: str  # the type of the largest
    calls: int
    ms: float
    share: float  # of all ops' time
    nbytes: int
    gb_per_second: float


@dataclass
class Ablation:
    name: str
    step_ms: float | None
    note: str  # the change, or why there is no figure


class Profile(BaseModel):
    title: str
    step: str
    step_ms: float
    ops: list[OpTime]  # slowest first
    ablations: list[Ablation]
    trace: dict[str, Any] = Field(exclude=True, repr=False)  # as JSON, it opens in Perfetto
    explanation: Explanation = Field(exclude=True, repr=False)

    def html(self) -> str:
        """The page of `explain`, with these timings."""
        return render_page(self.explanation, self)

    def __str__(self) -> str:
        total = sum(op.ms for op in self.ops)
        summary = f"{self.step}: {self.step_ms:.3f} ms a step; its ops add up to {total:.3f} ms"
        rows: list[Sequence[object]] = [COLUMNS]
        for op in self.ops:
            each = f"{op.ms / op.calls * 1e3:.1f}", size(op.nbytes / op.calls)
            figures = f"{op.ms:.3f}", f"{op.share:.1%}", *each, f"{op.gb_per_second:,.1f}"
            rows.append((op.op, op.backend, op.module, op.weight, op.calls, *figures))
        sections = [f"{self.title}\n{summary}", table("<<<<>>>>>>", rows)]
        if self.ablations:
            rows = [
                (a.name, f"{a.step_ms:.3f}" if a.step_ms else "", a.note) for a in self.ablations
            ]
            sections.append(table("<><", [("without", "ms a step", ""), *rows]))
        return "\n\n".join(sections)


def profile(
    model: Model,
    config: Source | Sequence[Source] | None = None,
    *,
    batch: int = 1,
    context: int = 128,
    prefill: bool = False,
    ablate: bool = False,
    layers: int | None = None,
    **settings: Any,
) -> Profile:
    """Time a step that decodes `batch` sequences after `context` tokens, or that prefills them.

    `ablate` also times it with each optional pass off. `layers` keeps only the first layers.
    """
    build = Build(model, with_layers(model, Pipeline(Layers(config, settings)), layers))
    workload = _Workload(build, batch, context, prefill)
    explanation = explain_build(build)
    # These come first, since on a GPU torch's profiler slows every launch after it, for good.
    names = _worth_ablating(build.pipeline, explanation) if ablate else []
    without = {name: _step_ms_without(workload, name) for name in names}
    with workload.ready({}) as (llm, step):
        runner, step_ms = llm.engine.runner, _step_ms(llm, step)
        traffic = Traffic(llm.graph, llm.config.kv_cache_config.tokens_per_block)
        with runner.interpreted_by(traffic):
            runner.run(step)
        if not (steps := record_steps(runner, step, llm.device)):
            raise AutoDeployError("torch's profiler saw no kernels; CUPTI may be missing or in use")
    nodes = {node.name: node for node in llm.graph.graph.nodes}
    ops = _op_times(steps, nodes, traffic.nbytes)
    typical = sorted(steps, key=lambda spans: sum(span.duration for span in spans))[len(steps) // 2]
    return Profile(
        title=explanation.title, step=str(workload), step_ms=step_ms, ops=ops,
        ablations=[_ablation(name, found, step_ms) for name, found in without.items()],
        trace=perfetto_trace(typical, nodes, explanation.title), explanation=explanation,
    )  # fmt: skip


class _Workload:
    def __init__(self, build: Build, batch: int, context: int, prefill: bool) -> None:
        self._build, self._batch, self._context, self._prefill = build, batch, context, prefill
        config = build.pipeline.config
        tokens = batch * context if prefill else batch
        if (
            min(batch, context) < 1
            or batch > config.max_batch_size
            or tokens > config.max_num_tokens
        ):
            raise ConfigError(
                f"a step takes 1 to {config.max_batch_size} sequences (max_batch_size) and 1 to "
                f"{config.max_num_tokens} tokens (max_num_tokens), so it cannot be: {self}"
            )
        if context + (not prefill) > (limit := build.exported.max_seq_len):
            raise ConfigError(f"a context of {context} leaves no room within max_seq_len {limit}")
        # While later prompts fill the cache, earlier ones decode.
        decodes = 1 + (batch - 1) * math.ceil(context / max(1, config.max_num_tokens - batch))
        script = Script(build.exported.vocab_size, limit)
        self._requests = [script.request(context, decodes=decodes) for _ in range(batch)]
        self._settings = room_for(self._requests, config) | _graphs_for(tokens, config)

    def __str__(self) -> str:
        if self._prefill:
            return f"prefill of {self._batch} x {self._context} tokens"
        return f"decode at batch {self._batch} after {self._context} tokens"

    @contextmanager
    def ready(self, transforms: dict[str, Any]) -> Iterator[tuple[LLM, list[Work]]]:
        """A deployed model, and the step to time. It can run any number of times."""
        gc.collect()  # whatever held the model before
        pipeline = variant(self._build.pipeline, self._settings | {"transforms": transforms})
        with (
            self._build.serve(pipeline) as llm, on_device(llm.device), torch.inference_mode(),
            closing(Stepper(llm).steps(self._requests)) as steps,
        ):  # fmt: skip
            for batch, _, _ in steps:
                if len(batch) == self._batch and (
                    self._prefill or all(w.start >= self._context for w in batch)
                ):
                    yield llm, batch
                    return
            raise ConfigError(
                f"there is no room for {self}, in the cache or within max_seq_len: the first "
                f"sequences decode while the other prompts are read. {llm.memory}"
            )


def _graphs_for(tokens: int, config: Config) -> dict[str, Any]:
    """Capture few CUDA graphs beside the one that the step takes."""
    graphs = config.cuda_graph_config
    sizes = sorted(n for n in graphs.batch_sizes if n >= tokens)
    # With no count at all, a small model would lose the graphs of larger steps too.
    counts = sorted(graphs.token_counts)
    counts = [n for n in counts if n >= tokens] or counts[-1:]
    return {"cuda_graph_config": {"batch_sizes": sizes[:1], "token_counts": counts[:1]}}


def _step_ms(llm: LLM, step: list[Work]) -> float:
    """The median of several rounds. In a round the host runs ahead, as it does when serving."""

    def seconds(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            logits = llm.engine.runner.run(step)
        logits[0, 0].item()
        return (time.perf_counter() - start) / repeats

    with progress("Timing"):
        repeats = max(1, round(ROUND_SECONDS / min(seconds(1), seconds(1))))
        return statistics.median(seconds(repeats) for _ in range(ROUNDS)) * 1e3


def _worth_ablating(pipeline: Pipeline, explanation: Explanation) -> list[str]:
    idle = {run.name for run in explanation.passes if not run.changed}
    optional = (name for name in pipeline.order if not pipeline.passes[name].required)
    return [name for name in optional if pipeline.enabled(name) and name not in idle]


def _step_ms_without(workload: _Workload, name: str) -> float | str:
    """The time, or why there is none."""
    try:
        with workload.ready({name: {"enabled": False}}) as (llm, step):
            return _step_ms(llm, step)
    except AutoDeployError as error:  # such as too little memory
        return str(error)


def _ablation(name: str, found: float | str, usual_ms: float) -> Ablation:
    if isinstance(found, str):
        return Ablation(name, None, found)
    return Ablation(name, found, f"{found / usual_ms - 1:+.1%}")


def _op_times(
    steps: list[list[Span]], nodes: dict[str, Node], nbytes: dict[Node, float]
) -> list[OpTime]:
    def place(name: str | None) -> tuple[str, str, str, str]:
        if (node := nodes.get(name or "")) is None:
            return "other kernels", "", "", ""
        weights = (source for source in node.all_input_nodes if recipe(source))
        largest = max(weights, key=lambda weight: weight.meta["recipe"].nbytes, default=None)
        module = any_layer(origin(node).module)
        return op_name(node), backend_of(node), module, type_of(largest) if largest else ""

    times: dict[tuple[str, str, str, str], list[float]] = defaultdict(lambda: [0.0] * len(steps))
    members = defaultdict(set)
    for index, spans in enumerate(steps):
        for span in spans:
            times[key := place(span.node)][index] += span.duration / 1e3
            members[key].add(nodes.get(span.node or ""))
    medians = {key: statistics.median(by_step) for key, by_step in times.items()}
    ops = []
    for key, ms in sorted(medians.items(), key=lambda item: -item[1]):
        moved = round(sum(nbytes.get(node, 0) for node in members[key] if node))
        share, speed = ms / sum(medians.values()), moved / ms / 1e6 if ms else 0
        ops.append(OpTime(*key, len(members[key]), ms, share, moved, speed))
    return ops
