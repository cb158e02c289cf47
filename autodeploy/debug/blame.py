"""Finding the first pass, and the first node, at which a wrong engine leaves transformers."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from autodeploy.debug.builds import variant
from autodeploy.debug.kernel_check import MEASURE, check_kernels, raised
from autodeploy.debug.ops import STEP, backend_of
from autodeploy.debug.reference import ROUNDING, Check, Phases, Yardstick, load_reference
from autodeploy.debug.requests import Stepper
from autodeploy.debug.sketches import Sketcher, Sketches, first_divergence, sketch_modules
from autodeploy.deploy import Build
from autodeploy.graph.listing import call_of, type_of
from autodeploy.graph.nodes import op_name, origin
from autodeploy.progress import progress
from autodeploy.transforms import Stage
from autodeploy.transforms.manager import EXPORT

ONLY_AS_DEPLOYED = (
    "the graph is right after every pass when it runs node by node, so the fault is in CUDA graphs "
    "or between kernels that overlap; try `compile_backend: torch-simple`"
)


@dataclass
class Culprit:
    pass_name: str | None  # "export" if the graph is wrong before any pass has run
    finding: str
    node: str | None = None  # its name, as in dumps
    call: str | None = None
    module: str | None = None
    source: str | None = None

    @staticmethod
    def at(pass_name: str, node: Node, finding: str) -> "Culprit":
        call = f"{type_of(node)} = {call_of(node)}"
        return Culprit(pass_name, finding, node.name, call, *origin(node))

    @staticmethod
    def kernel(pass_name: str, node: Node, check: Check) -> "Culprit":
        if check.measure != MEASURE:
            return Culprit.at(pass_name, node, check.measure)
        kernel = f"the {backend_of(node)} kernel of `{op_name(node)}`"
        error = f"differs from the op's reference by {check.error:.1e}"
        return Culprit.at(pass_name, node, f"{kernel} {error}; {check.allowed:.1e} is allowed")

    def __str__(self) -> str:
        if self.pass_name is None:
            return f"No pass is to blame: {self.finding}."
        name = "none; export or weight loading" if self.pass_name == EXPORT else self.pass_name
        return (
            f"First wrong pass: {name}\nFirst wrong node: {self.node}: {self.call}\n"
            f"    in {self.module} ({self.source})\n    {self.finding}"
        )


class Search:
    """Bisects the pipeline, holding the weights of one graph at a time."""

    def __init__(
        self, build: Build, stepper: Stepper, phases: Phases, yardstick: Yardstick
    ) -> None:
        self._build, self._pipeline = build, variant(build.pipeline, {})
        self._stepper, self._phases, self._yardstick = stepper, phases, yardstick

    def culprit(self) -> Culprit:
        names = [EXPORT, *self._pipeline.order]
        with progress("Looking for the first wrong pass"):
            first = bisect.bisect_left(names, True, key=self._is_wrong)
            if first == len(names):
                return Culprit(None, ONLY_AS_DEPLOYED)
            return self._first_node(names[first], names[first - 1] if first else None)

    def _is_wrong(self, name: str) -> bool:
        results = self._run(Interpreter(self._graph_after(name)[0]))
        try:
            return not all(self._yardstick.check(*result).passed for result in results)
        except Exception:  # a wrong graph may raise anything
            return True

    def _first_node(self, name: str, previous: str | None) -> Culprit:
        good, had_kernels = self._good_sketches(previous)
        module, makers = self._graph_after(name)
        sketcher = Sketcher(module)
        try:
            list(self._run(sketcher))
        except Exception as error:  # as above
            return Culprit.at(name, sketcher.node, raised(error))
        if _has_kernels(module) and not had_kernels:
            for node, check in check_kernels(module, self._stepper, self._phases).items():
                if not check.passed:
                    return Culprit.kernel(name, node, check)
        dtype = self._build.dtype
        noise = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
        node, distance = first_divergence(list(module.graph.nodes), sketcher.sketches, good, noise)
        before = "transformers" if previous is None else "the graph before this pass"
        finding = f"nothing in {before} has its values"
        if distance is not None:
            finding = f"it differs from its counterpart in {before} by {distance:.1e} (relative L2)"
            if distance <= noise:
                finding += "; that is only rounding, so the limit may be too tight"
        if makers.get(node, name) not in (EXPORT, *self._pipeline.up_to(name)):
            name = makers[node]  # one that had to run too
        return Culprit.at(name, node, finding)

    def _good_sketches(self, name: str | None) -> tuple[Sketches, bool]:
        if name is None:
            requests = itertools.chain(*self._phases.values())
            return sketch_modules(load_reference(self._build, self._build.dtype), requests), False
        module, _ = self._graph_after(name)
        list(self._run(sketcher := Sketcher(module)))
        return dict(enumerate(sketcher.sketches.values())), _has_kernels(module)

    def _graph_after(self, name: str) -> tuple[GraphModule, dict[Node, str]]:
        """The graph with its weights, and the pass that made each node.

        A graph with only some of its caches could not run a step, so it gets the rest.
        """
        build, pipeline, makers = self._build, self._pipeline, dict[Node, str]()

        def note_makers(maker: str, module: GraphModule) -> None:
            makers.update({node: maker for node in module.graph.nodes if node not in makers})

        done = [ROUNDING, *pipeline.up_to(name)]
        module, report = build.rewrite(pipeline.only(done), note_makers)
        needed = [Stage.CACHE_INIT] * _has_caches(module) + [Stage.WEIGHT_LOAD]
        rest = [n for n in pipeline.order if n not in done and pipeline.passes[n].required]
        pipeline.only(rest).run(module, build.exported, build.target, report, needed, [note_makers])
        return module, makers

    def _run(self, interpreter: Interpreter) -> Iterator[tuple[str, Tensor]]:
        """Each phase's logits. A graph without caches takes one whole request at a time."""
        for phase, requests in self._phases.items():
            if _has_caches(interpreter.module):
                with self._stepper.runner.interpreted_by(interpreter):
                    logits = self._stepper.logits(requests)
            else:
                device, rows = self._build.target.device, []
                for request in requests:
                    inputs = [request.ids], [range(len(request.ids))], request.positions
                    rows += interpreter.run(*(torch.tensor(x, device=device) for x in inputs))
                logits = torch.cat(rows).float().cpu()
            yield phase, logits


def _has_caches(module: Any) -> bool:
    return len(module.graph.find_nodes(op="placeholder")) > STEP


def _has_kernels(module: GraphModule) -> bool:
    return any("implementation" in node.meta for node in module.graph.nodes)
