"""Errors for models that cannot be served, each with the module, the source line and the cause."""

import traceback
from collections.abc import Iterable
from types import FrameType

from torch import nn
from torch.fx import Node

from autodeploy.errors import UnsupportedModelError
from autodeploy.graph.nodes import Origin, is_model_code, origin


def refuse(where: Node | Origin, cause: str) -> UnsupportedModelError:
    place = origin(where) if isinstance(where, Node) else where
    return UnsupportedModelError(f"cannot serve {place}: {cause}")


def blame(model: nn.Module, frames: Iterable[tuple[FrameType, int]]) -> Origin:
    """The innermost module and line of model code among frames that run outermost first."""
    paths = {id(module): path for path, module in model.named_modules()}
    module, source = "", "source unknown"
    for frame, line in frames:
        module = paths.get(id(frame.f_locals.get("self")), module)
        if is_model_code(frame.f_code.co_filename):
            source = f"{frame.f_code.co_filename}:{line}"
    return Origin(module or "the model", source)


def refuse_failure(model: nn.Module, error: Exception) -> UnsupportedModelError:
    detail = " ".join(str(error).strip().splitlines()[:2])[:400]
    if "DataDependent" in type(error).__name__:
        detail = "its control flow or shapes depend on the values of tensors"
    cause = f"torch.export failed with {type(error).__name__}: {detail}"
    return refuse(blame(model, traceback.walk_tb(error.__traceback__)), cause)
