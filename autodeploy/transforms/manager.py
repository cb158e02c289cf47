"""The pass manager: it orders passes, runs and times them, and verifies what they leave."""

import time
from collections.abc import Container

from torch.fx import GraphModule

from autodeploy.config import Config, Layers
from autodeploy.custom_ops.registry import Target
from autodeploy.errors import AutoDeployError
from autodeploy.export import Exported
from autodeploy.graph.editor import Editor
from autodeploy.graph.tidy import tidy
from autodeploy.transforms.job import Job
from autodeploy.transforms.registry import PassOptions, Stage, available_passes
from autodeploy.transforms.report import PassReport, Report

WEIGHT_FREE_STAGES = frozenset(stage for stage in Stage if stage < Stage.WEIGHT_LOAD)


class Pipeline:
    """Validated settings, and the passes that they name in running order."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self.config = layers.validate(Config)
        self._passes = available_passes(self.config.plugins)
        self._options = {name: self._validate(name) for name in self.config.transforms}
        self.order = self._order()

    def run(
        self,
        module: GraphModule,
        exported: Exported,
        target: Target,
        report: Report,
        stages: Container[Stage] = frozenset(Stage),
    ) -> None:
        """Rewrite `module` in place with the passes of these stages, adding them to `report`."""
        for name in self.order:
            if self._passes[name].stage not in stages:
                continue
            options = self._options[name]
            entry = report[name] = PassReport(options.enabled)
            if options.enabled:
                start = time.perf_counter()
                job = Job(module, Editor(module), options, entry, self.config, target, exported)
                self._run_pass(name, job)
                entry.seconds = time.perf_counter() - start
            if options.expect_matches not in (None, entry.matches):
                reason = f"; it declined: {entry.declined[0].reason}" if entry.declined else ""
                problem = f"expected {options.expect_matches}, found {entry.matches}{reason}"
                raise self._layers.error(("transforms", name, "expect_matches"), problem)
        module.recompile()

    def _run_pass(self, name: str, job: Job) -> None:
        try:
            self._passes[name].run(job)
            tidy(job.module)
            _verify(job.module)
        except AutoDeployError:
            raise
        except Exception as error:
            raise AutoDeployError(f"the pass {name} failed: {error!r}") from error

    def _validate(self, name: str) -> PassOptions:
        path = ("transforms", name)
        if name not in self._passes:
            raise self._layers.unknown(path, "pass", self._passes)
        options = self._layers.validate(self._passes[name].options, path)
        if self._passes[name].required and not options.enabled:
            raise self._layers.error((*path, "enabled"), "no model can be served without this pass")
        if options.before and options.after:
            raise self._layers.error((*path, "after"), "give `before` or `after`, not both")
        return options

    def _order(self) -> list[str]:
        moving = {n: o for n, o in self._options.items() if o.before or o.after}
        order = [name for name in self._options if name not in moving]
        order.sort(key=lambda name: self._passes[name].stage)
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
            stage, other = self._passes[name].stage, self._passes[anchor].stage
            if stage != other:
                stages = f"{anchor} runs in {other.name.lower()}, not {stage.name.lower()}"
                raise self._layers.error(path, f"a pass stays in its stage, and {stages}")
            order.insert(order.index(anchor) + bool(options.after), name)
        return order


def _verify(module: GraphModule) -> None:
    module.graph.lint()
    for node in module.graph.nodes:
        if node.op == "call_function" and "val" not in node.meta:
            raise ValueError(f"{node.name} has no shape; add nodes through `job.edit`")
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            raise ValueError(f"{node.name} works in place, and graphs must be functional")
