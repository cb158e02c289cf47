"""The pass manager: it orders passes, runs and times them, and verifies what they leave."""

import copy
import logging
import time
import traceback
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from torch.fx import GraphModule, Node

from autodeploy.config import Config, Layers
from autodeploy.config.layers import KeyPath
from autodeploy.custom_ops.registry import Target
from autodeploy.errors import AutoDeployError, ConfigError
from autodeploy.export import Exported
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import origin
from autodeploy.graph.tidy import tidy
from autodeploy.transforms.job import Job
from autodeploy.transforms.registry import Pass, PassOptions, Stage, available_passes
from autodeploy.transforms.report import PassReport, Report

logger = logging.getLogger("autodeploy")

WEIGHT_FREE_STAGES = frozenset(stage for stage in Stage if stage < Stage.WEIGHT_LOAD)
EXPORT = "export"  # stands for a pass's name where the graph is as export left it

# Called with the name of each pass that changes the graph, and the graph. It must only read.
Observer = Callable[[str, GraphModule], None]


class Pipeline:
    """Validated settings, and the passes that they name in running order."""

    def __init__(self, layers: Layers) -> None:
        self.passes = available_passes(layers.plugins())
        self._configure(layers.translated(self.has))
        in_use = {self.passes[name].plugin for name in self.order}
        for name, entry in self.passes.items():
            if entry.plugin and entry.plugin not in in_use:
                logger.warning("%s: %s runs only if `transforms` names it", entry.plugin, name)

    def overridden(self, settings: Mapping[str, Any]) -> "Pipeline":
        other = copy.copy(self)
        other._configure(self._layers.overridden(settings))
        return other

    def only(self, names: Container[str]) -> "Pipeline":
        other = copy.copy(self)
        other.order = [name for name in self.order if name in names]
        return other

    def has(self, path: KeyPath) -> bool:
        """Whether a setting, pass or option exists here, whatever it means to AutoDeploy."""
        match path:
            case ["transforms", name]:
                return name in self.passes
            case ["transforms", str(name), option]:
                return name in self.passes and option in self.passes[name].options.model_fields
        section: Any = Config
        for key in path:
            if key not in getattr(section, "model_fields", ()):
                return False
            section = section.model_fields[key].annotation
        return True

    def enabled(self, name: str) -> bool:
        return self._options[name].enabled

    def weight_free(self) -> list[str]:
        return [name for name in self.order if self.passes[name].stage in WEIGHT_FREE_STAGES]

    def up_to(self, last: str) -> list[str]:
        """The passes that have run once `last` has."""
        names = [EXPORT, *self.order]
        if last not in names:
            raise ConfigError(f"stop_after takes one of {', '.join(names)}; not {last!r}")
        return self.order[: names.index(last)]

    def run(
        self,
        module: GraphModule,
        exported: Exported,
        target: Target,
        report: Report,
        stages: Container[Stage] = frozenset(Stage),
        observers: Iterable[Observer] = (),
    ) -> None:
        """Rewrite `module` in place with the passes of these stages, adding them to `report`."""
        for name in self.order:
            if self.passes[name].stage not in stages:
                continue
            options = self._options[name]
            explains = options.explain_misses
            explains = bool(self.passes[name].plugin) if explains is None else explains
            entry = report[name] = PassReport(options.enabled, explains_misses=explains)
            if options.enabled:
                before, start = _calls(module), time.perf_counter()
                job = Job(module, Editor(module), options, entry, self.config, target, exported)
                _run_pass(self.passes[name], job)
                entry.seconds = time.perf_counter() - start
                entry.changed = _calls(module) != before
                for observe in observers if entry.changed else ():
                    observe(name, module)
            if options.expect_matches not in (None, entry.matches):
                reason = f"; it declined: {entry.declined[0].reason}" if entry.declined else ""
                problem = f"expected {options.expect_matches}, found {entry.matches}{reason}"
                raise self._layers.error(("transforms", name, "expect_matches"), problem)
        module.recompile()

    def _configure(self, layers: Layers) -> None:
        self._layers, self.config = layers, layers.validate(Config)
        self._options = {name: self._validate(name) for name in self.config.transforms}
        self.order = self._order()

    def _validate(self, name: str) -> PassOptions:
        path = ("transforms", name)
        if name not in self.passes:
            raise self._layers.unknown(path, "pass", self.passes)
        options = self._layers.validate(self.passes[name].options, path)
        if self.passes[name].required and not options.enabled:
            raise self._layers.error((*path, "enabled"), "no model can be served without this pass")
        if options.before and options.after:
            raise self._layers.error((*path, "after"), "give `before` or `after`, not both")
        return options

    def _order(self) -> list[str]:
        moving = {n: o for n, o in self._options.items() if o.before or o.after}
        order = [name for name in self._options if name not in moving]
        order.sort(key=lambda name: self.passes[name].stage)
        while moving:
            ready = [name for name, o in moving.items() if (o.before or o.after) in order]
            name = (ready or list(moving))[0]
            options = moving.pop(name)
            anchor = str(options.before or options.after)
            path = ("transforms", name, "before" if options.before else "after")
            if anchor not in self._options:
                raise self._layers.unknown((*path, anchor), "pass", self._options)
            if not ready:
                raise self._layers.error(path, "`before` and `after` form a circle")
            stage, other = self.passes[name].stage, self.passes[anchor].stage
            if stage != other:
                stages = f"{anchor} runs in {other.name.lower()}, not {stage.name.lower()}"
                raise self._layers.error(path, f"a pass stays in its stage, and {stages}")
            # Passes with one anchor run in the order that they are listed.
            siblings = [n for n in order if options.after and self._options[n].after == anchor]
            order.insert(order.index([anchor, *siblings][-1]) + bool(options.after), name)
        return order


def _calls(module: GraphModule) -> list[object]:
    return [(node, node.target, node.args, node.kwargs) for node in module.graph.nodes]


def _run_pass(entry: Pass, job: Job) -> None:
    try:
        entry.run(job)
    except AutoDeployError:
        raise
    except Exception as error:
        site = "" if job.edit.anchor.op == "output" else f" at {_named(job.edit.anchor)}"
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == entry.file]
        line = f" ({entry.file}:{own[-1].lineno})" if own else ""
        raise AutoDeployError(f"the pass {entry.name} failed{site}: {error!r}{line}") from error
    try:
        tidy(job.module)
        _verify(job.module)
    except Exception as error:
        raise AutoDeployError(
            f"the pass {entry.name} failed, leaving an invalid graph: {error}"
        ) from error


def _verify(module: GraphModule) -> None:
    seen: set[Node] = set()
    for node in module.graph.nodes:
        if node.op not in ("placeholder", "output") and "val" not in node.meta:
            raise ValueError(f"{_named(node)} has no shape; add nodes through `job.edit`")
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            raise ValueError(f"{_named(node)} works in place; graphs must be functional")
        if not seen.issuperset(node.all_input_nodes):  # `tidy` has sorted whatever can be
            raise ValueError(f"{_named(node)} needs its own result or an erased node's")
        seen.add(node)
    module.graph.lint()


def _named(node: Node) -> str:
    return f"node {node.name} in {origin(node)}"
