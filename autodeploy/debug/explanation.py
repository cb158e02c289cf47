"""`explain`: what the passes make of a model, with no weights and no GPU."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, Field, SkipValidation
from torch.fx import GraphModule, Node

from autodeploy.config import Config, Layers
from autodeploy.config.layers import Source
from autodeploy.custom_ops.collectives import all_gather, all_reduce
from autodeploy.custom_ops.registry import OPS, Target
from autodeploy.debug.builds import title
from autodeploy.debug.gpus import find_gpu
from autodeploy.debug.ops import backend_of, parts_of, reference_of
from autodeploy.debug.page import render_page
from autodeploy.debug.text import size, table
from autodeploy.debug.views import Views
from autodeploy.deploy import Build, Model
from autodeploy.errors import ConfigError
from autodeploy.graph.listing import type_of
from autodeploy.graph.nodes import fake_arguments, is_view, op_name, origin, recipe, value
from autodeploy.runtime.memory import MemoryPlan, available_memory, plan_memory
from autodeploy.transforms import Pipeline
from autodeploy.transforms.manager import EXPORT
from autodeploy.transforms.report import DeclinedSites


@dataclass
class PassRun:
    name: str
    stage: str
    doc: str
    enabled: bool
    changed: bool
    matches: int
    seconds: float
    ops: int  # in the graph afterwards, views aside
    notes: list[str]
    declined: list[DeclinedSites]


@dataclass
class Kernel:
    op: str
    backend: str
    parts: list[str]
    module: str
    result: str
    weight_bytes: int


@dataclass
class LayerKernels:
    title: str
    kernels: list[Kernel]


@dataclass
class Choice:
    op: str
    backend: str
    calls: int
    passed_over: dict[str, str]  # why each other backend was not chosen


@dataclass
class Exchanges:
    """What one step's collectives carry, counted as the size of their results."""

    ranks: int
    collectives: int
    bytes_per_token: int
    bytes_per_logit_row: int

    def __str__(self) -> str:
        return (
            f"{self.ranks} ranks, each with the kernels and the memory shown. A step has "
            f"{self.collectives} collectives: {size(self.bytes_per_token)} for each token, and "
            f"{size(self.bytes_per_logit_row)} for each row of logits"
        )


class Explanation(BaseModel, arbitrary_types_allowed=True):
    title: str
    export_seconds: float
    exported_ops: int
    passes: list[PassRun]
    layers: list[LayerKernels]  # one of each kind, then what is outside them
    backends: list[Choice]
    exchanges: Exchanges | None  # None for one rank
    memory: MemoryPlan
    memory_problem: str | None  # why the model would not start
    views: SkipValidation[Views] = Field(exclude=True, repr=False)

    def html(self) -> str:
        """One self-contained page."""
        return render_page(self)

    def __str__(self) -> str:
        sections = [self.title, self._passes()]
        for layer in self.layers:
            rows = [("op", "backend", "with", "module", "result", "weights")] + [
                (k.op, k.backend, ", ".join(k.parts), k.module, k.result, size(k.weight_bytes))
                for k in layer.kernels
            ]
            sections.append(f"Kernels: {layer.title}\n{table('<<<<<>', rows)}")
        lines = ["Backends"]
        for choice in self.backends:
            lines.append(f"{choice.op}: {choice.backend} x{choice.calls}")
            lines += [f"    not {name}: {reason}" for name, reason in choice.passed_over.items()]
        sections += ["\n".join(lines), *([f"Ranks\n{self.exchanges}"] if self.exchanges else [])]
        sections.append(f"Memory\n{self.memory_problem or self.memory}")
        return "\n\n".join(sections)

    def _passes(self) -> str:
        rows: list[Sequence[object]] = [("pass", "matches", "declined", "ops left", "seconds")]
        rows.append(("export", "", "", self.exported_ops, f"{self.export_seconds:.3f}"))
        for run in self.passes:
            figures = run.matches, sum(s.count for s in run.declined), run.ops, f"{run.seconds:.3f}"
            rows.append((run.name, *(figures if run.enabled else ("off", "", "", ""))))
        header, export, *lines = table("<>>>>", rows).splitlines()
        for index, run in enumerate(self.passes):
            lines[index] = "\n    ".join([lines[index], *run.notes, *map(str, run.declined)])
        return "\n".join([header, export, *lines])


def explain(
    model: Model,
    config: Source | Sequence[Source] | None = None,
    *,
    gpu: str | None = None,
    **settings: Any,
) -> Explanation:
    """What each pass matched and declined, the kernels that result, and the memory plan.

    `gpu`, such as "h100" or "9.0:80", plans for a card that need not be present.
    """
    card = None if gpu is None else find_gpu(gpu)
    pipeline = Pipeline(Layers(config, settings | {"skip_loading_weights": True}))
    build = Build(model, pipeline, card.capability if card else None)
    return explain_build(build, int(card.gib * 2**30) if card else None)


def explain_build(build: Build, available: int | None = None) -> Explanation:
    pipeline, views = build.pipeline, Views(build.exported.graph)
    ops: dict[str, int] = {}

    def count(name: str, module: GraphModule) -> None:
        ops[name] = sum(not is_view(node) for node in module.graph.nodes)

    module, report = build.rewrite(pipeline.only(pipeline.weight_free()), views.observe, count)
    passes, left = [], ops[EXPORT]
    for name, run in report.items():
        entry, left = pipeline.passes[name], ops.get(name, left)
        figures = run.enabled, run.changed, run.matches, run.seconds, left
        passes.append(
            PassRun(name, entry.stage.name.lower(), entry.doc, *figures, run.notes, run.folded())
        )
    layers = [
        LayerKernels(view, [_kernel(node) for node in nodes if not is_view(node)])
        for view, nodes in views.split(module).items()
    ]
    memory, problem = _memory(build, module, available)
    return Explanation(
        title=title(build), export_seconds=build.export_seconds, exported_ops=ops[EXPORT],
        passes=passes, layers=layers, backends=_choices(module, build.target), memory=memory,
        memory_problem=problem, exchanges=_exchanges(module, pipeline.config), views=views,
    )  # fmt: skip


def _kernel(node: Node) -> Kernel:
    weights = sum(weight.nbytes for weight in map(recipe, node.all_input_nodes) if weight)
    about = op_name(node), backend_of(node), parts_of(node)
    return Kernel(*about, origin(node).module, type_of(node), weights)


def _exchanges(module: GraphModule, config: Config) -> Exchanges | None:
    if config.world_size == 1:
        return None
    sums, gathers = (
        [value(node) for node in module.graph.find_nodes(op="call_function", target=op)]
        for op in (all_reduce, all_gather)
    )
    rows = (sum(x.shape[-1] * x.dtype.itemsize for x in results) for results in (sums, gathers))
    return Exchanges(config.world_size, len(sums) + len(gathers), *rows)


def _choices(module: GraphModule, target: Target) -> list[Choice]:
    counts: Counter[tuple[str, str, tuple[tuple[str, str], ...]]] = Counter()
    for node in module.graph.nodes:
        if (reference := reference_of(node)) and (candidates := OPS[reference].implementations):
            chosen, reasons, usual = backend_of(node), {}, "the settings rule it out"
            for candidate in candidates:
                if candidate.name == chosen:
                    usual = f"it would fit, but {chosen} comes first"
                elif not candidate.automatic:
                    reasons[candidate.name] = "it is used only when the settings ask for it"
                else:
                    objection = candidate.support.objection(target, fake_arguments(node))
                    reasons[candidate.name] = objection or usual
            counts[op_name(node), chosen, tuple(reasons.items())] += 1
    return [Choice(op, chosen, calls, dict(why)) for (op, chosen, why), calls in counts.items()]


def _memory(
    build: Build, module: GraphModule, available: int | None
) -> tuple[MemoryPlan, str | None]:
    device = build.target.device
    given = module, build.pipeline.config, build.exported.max_seq_len, device
    if available is None:  # ranks on a CPU share its memory
        sharing = build.pipeline.config.world_size if device.type == "cpu" else 1
        available = available_memory(device) // sharing
    try:
        return plan_memory(*given, available), None
    except ConfigError as error:
        return replace(plan_memory(*given, 1 << 60), available=available, pages=0), str(error)
