"""Checking each kernel against its op's reference, on the inputs that it really gets."""

import statistics
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from autodeploy.custom_ops.registry import HALF_DTYPES
from autodeploy.debug.ops import CACHES, backend_of, choices_of, formats_of, reference_of
from autodeploy.debug.reference import MARGIN, Check, Phases, relative_error
from autodeploy.debug.requests import Request, Stepper
from autodeploy.errors import ConfigError
from autodeploy.formats.codes import E4M3
from autodeploy.graph.nodes import bind, defaults, op_name
from autodeploy.progress import progress

MEASURE = "relative L2 error against the op's reference"
FLOAT32_ERROR = 1e-4
FEW_TOKENS = 8  # no kernel rounds the inputs of so small a step to FP8


def check_kernels(module: GraphModule, stepper: Stepper, phases: Phases) -> dict[Node, Check]:
    """The worst result of each node that has a kernel, in graph order."""
    checker = _Checker(module)
    with stepper.runner.interpreted_by(checker), progress("Checking kernels"):
        try:
            for requests in phases.values():
                stepper.logits([_shortened(request) for request in requests])
        except ConfigError:
            raise
        except Exception as failure:  # a wrong op may raise anything
            return {checker.node: Check(_name(checker.node), raised(failure), torch.nan, 0)}
    checks = defaultdict(list)
    for (node, *_), steps in checker.errors.items():
        error, allowed = map(statistics.fmean, zip(*steps, strict=True))
        checks[node].append(Check(_name(node), MEASURE, error, allowed))
    return {node: max(found, key=severity) for node, found in checks.items()}


def severity(check: Check) -> tuple[bool, float]:
    return not check.passed, check.error / (check.allowed or 1)


def raised(error: Exception) -> str:
    return f"it raises {error!r:.200}"


def _name(node: Node) -> str:
    return f"{op_name(node)}: {backend_of(node)}"


def _shortened(request: Request) -> Request:
    """Every op runs three times, and more decode steps would show nothing new."""
    return request._replace(ids=request.ids[: request.ends[:5][-1]], ends=request.ends[:5])


class _Checker(Interpreter):
    """The references keep caches of their own, so a wrong write shows in a later step."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False  # `node` says where an error came from
        self.errors: dict[tuple[Node, int, str], list[tuple[float, float]]] = defaultdict(list)
        self._own_caches: dict[int, tuple[Tensor, Tensor]] = {}

    def run(self, *inputs: Any, **options: Any) -> Any:
        # Steps of one, a few and many tokens have kernels of their own, so they are judged apart.
        tokens = inputs[0].numel()
        self._size = "one" if tokens == 1 else "few" if tokens <= FEW_TOKENS else "many"
        for cache in tree_leaves(inputs[CACHES:]):
            if id(cache) not in self._own_caches:
                self._own_caches[id(cache)] = cache.clone(), cache.to(torch.float32, copy=True)
        return super().run(*inputs, **options)

    def run_node(self, node: Node) -> Any:
        self.node = node
        if "implementation" not in node.meta or not (reference := reference_of(node)):
            return super().run_node(node)
        args = bind(node.target, *self.fetch_args_kwargs_from_env(node))
        if args.get("router") and args["x"].dtype in HALF_DTYPES:  # rounding would flip choices
            ids, weights = choices_of(args)
            args |= {"router": None, "ids": ids, "weights": weights}

        def by_reference(wide: bool) -> list[Tensor]:
            def prepare(given: Any) -> Any:
                if id(given) in self._own_caches:
                    return self._own_caches[id(given)][wide]
                given = given.to_dense() if getattr(given, "is_mkldnn", False) else given
                return _widened(given) if wide else given

            names = args.keys() & defaults(reference).keys()
            return tree_leaves(reference(**{n: map_aggregate(args[n], prepare) for n in names}))

        exact, rounded = by_reference(wide=True), by_reference(wide=False)
        result = node.target(**args)  # type: ignore[operator]
        takes_fp8 = self._size == "many" and any(format.fp8_inputs for format in formats_of(node))
        for index, found in enumerate(tree_leaves(result)):
            if not found.is_floating_point():  # a choice, which the ops after it are judged on
                continue
            # A reference that rounds only its result would be too hard to match.
            one_rounding = torch.finfo(E4M3 if takes_fp8 else found.dtype).eps / 2
            own = relative_error(rounded[index], exact[index])
            allowed = max(MARGIN * own, MARGIN * one_rounding, FLOAT32_ERROR)
            error = relative_error(found, exact[index])
            self.errors[node, index, self._size].append((error, allowed))
        return result


def _widened(given: Any) -> Any:
    if isinstance(given, Tensor):
        return given.float() if given.dtype in HALF_DTYPES else given
    return torch.float32 if isinstance(given, torch.dtype) and given in HALF_DTYPES else given
