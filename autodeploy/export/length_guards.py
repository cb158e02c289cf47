"""Finding where a model's control flow depends on the number of tokens.

torch.export objects only after tracing, when it can no longer say which module did it.
"""

import itertools
import traceback
from typing import Any

import sympy
import torch
from sympy.core.function import Application
from torch import nn

from autodeploy.errors import UnsupportedModelError
from autodeploy.export.refusal import blame, refuse
from autodeploy.graph.nodes import is_model_code


class LengthGuards(list[Any]):
    """Replaces the tracer's list of assumptions, and notes the first that some length breaks."""

    def __init__(self, model: nn.Module, max_tokens: int) -> None:
        super().__init__()
        self._model, self._max_tokens = model, max_tokens
        self.refusal: UnsupportedModelError | None = None

    def watch(self, tokens: torch.SymInt) -> None:
        self._symbol, shapes = tokens.node.expr, tokens.node.shape_env
        assert shapes is not None
        self.extend(shapes.guards)
        shapes.guards = self

    def append(self, guard: Any) -> None:
        if isinstance(guard.expr, sympy.Ne) and not _model_is_asking():
            return  # torch asks whether `table[:tokens]` is all of it, only to choose its strides
        corners = [abs(n) + step for n in guard.expr.atoms(sympy.Integer) for step in (-1, 0, 1)]
        lengths = {*range(2, 10), self._max_tokens, *corners}
        results = {guard.expr.subs(self._symbol, n) for n in lengths if 2 <= n <= self._max_tokens}
        functions = {type(call).__name__ for call in guard.expr.atoms(Application)}
        if functions and functions <= {"Min", "Max"} and results == {sympy.true}:
            return  # it is linear between the corners, so it holds, though torch cannot show that
        super().append(guard)
        if self.refusal is None and sympy.false in results:
            assumed = str(guard.expr).replace(str(self._symbol), "tokens")
            self.refusal = refuse(
                blame(self._model, reversed(list(traceback.walk_stack(None)))),
                f"the model loops or branches on the number of tokens (tracing assumed {assumed}), "
                "so one graph cannot serve every length",
            )


def _model_is_asking() -> bool:
    """Whether the model's own code is testing a size, rather than an op that it called."""
    frames = (frame.f_code for frame, _ in traceback.walk_stack(None))
    pairs = itertools.pairwise(frames)
    called = next((inner for inner, outer in pairs if is_model_code(outer.co_filename)), None)
    return called is None or called.co_name == "__bool__"
