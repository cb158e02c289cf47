"""Finding where a model's control flow depends on the number of tokens.

torch.export objects only after tracing, when it can no longer say which module did it.
"""

import traceback
from typing import Any

import sympy
import torch
from torch import nn

from autodeploy.errors import UnsupportedModelError
from autodeploy.export.refusal import blame, refuse


class LengthGuards(list[Any]):
    """Replaces the tracer's list of assumptions, and notes the first that some length breaks."""

    def __init__(self, model: nn.Module, max_tokens: int) -> None:
        super().__init__()
        self._model, self._max_tokens = model, max_tokens
        self.refusal: UnsupportedModelError | None = None

    def watch(self, tokens: torch.SymInt) -> None:
        self._symbol, shapes = tokens.node.expr, tokens.node.shape_env
        self.extend(shapes.guards)
        shapes.guards = self

    def append(self, guard: Any) -> None:
        super().append(guard)
        lengths = {*range(2, 10), self._max_tokens, *guard.expr.atoms(sympy.Integer)}
        results = (guard.expr.subs(self._symbol, n) for n in lengths if 2 <= n <= self._max_tokens)
        unprovable = "Min(" in str(guard.expr)  # torch cannot show these even when they hold
        if self.refusal is None and (unprovable or sympy.false in results):
            assumed = str(guard.expr).replace(str(self._symbol), "tokens")
            self.refusal = refuse(
                blame(self._model, reversed(list(traceback.walk_stack(None)))),
                f"the model loops or branches on the number of tokens (tracing assumed {assumed}), "
                "so one graph cannot serve every length",
            )
