"""Errors for models that cannot be served, each with the module, the source line and the cause."""

import traceback
from pathlib import Path

import torch
from torch import nn
from torch.fx import Node

from autodeploy.errors import UnsupportedModelError
from autodeploy.graph.nodes import Origin, origin

NOT_MODEL_CODE = (Path(torch.__file__).parent, Path(__file__).parents[1])


def refuse(where: Node | Origin, cause: str) -> UnsupportedModelError:
    place = origin(where) if isinstance(where, Node) else where
    return UnsupportedModelError(f"cannot serve {place}: {cause}")


def refuse_trace(model: nn.Module, error: Exception) -> UnsupportedModelError:
    """Blame the innermost model code that was running when tracing failed."""
    paths = {id(module): path for path, module in model.named_modules()}
    module, source = "", "source unknown"
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = Path(frame.f_code.co_filename)
        module = paths.get(id(frame.f_locals.get("self")), module)
        if not any(file.is_relative_to(folder) for folder in NOT_MODEL_CODE):
            source = f"{file}:{line}"
    detail = " ".join(str(error).strip().splitlines()[:2])[:400]
    if "DataDependent" in type(error).__name__:
        detail = "its control flow or shapes depend on the values of tensors"
    cause = f"torch.export failed with {type(error).__name__}: {detail}"
    return refuse(Origin(module or "the model", source), cause)
