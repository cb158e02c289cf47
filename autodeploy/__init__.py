"""autodeploy compiles an unmodified Hugging Face model for fast paged inference."""

import importlib
from typing import TYPE_CHECKING, Any

from autodeploy.errors import (
    AutoDeployError,
    CheckpointError,
    ConfigError,
    RequestError,
    UnsupportedModelError,
)
from autodeploy.outputs import CompletionOutput, Logprob, RequestOutput
from autodeploy.sampling_params import SamplingParams

if TYPE_CHECKING:
    from autodeploy.deploy import auto_deploy, build_graph
    from autodeploy.llm import LLM

__all__ = [
    "LLM",
    "AutoDeployError",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "UnsupportedModelError",
    "auto_deploy",
    "build_graph",
]

# These need torch and transformers, which take seconds to import.
_LAZY = {"auto_deploy": "deploy", "build_graph": "deploy", "LLM": "llm"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'autodeploy' has no attribute {name!r}")
    return getattr(importlib.import_module(f"autodeploy.{_LAZY[name]}"), name)
