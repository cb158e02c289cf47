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
from autodeploy.garbage import collection_paused
from autodeploy.outputs import CompletionOutput, Logprob, RequestOutput
from autodeploy.sampling_params import SamplingParams

if TYPE_CHECKING:
    from autodeploy.debug.explanation import explain
    from autodeploy.debug.profiling import profile
    from autodeploy.debug.verification import verify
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
    "explain",
    "profile",
    "verify",
]

# These need torch and transformers, which take seconds to import.
_LAZY = {
    "auto_deploy": "deploy",
    "build_graph": "deploy",
    "LLM": "llm",
    "explain": "debug.explanation",
    "profile": "debug.profiling",
    "verify": "debug.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'autodeploy' has no attribute {name!r}")
    with collection_paused():
        return getattr(importlib.import_module(f"autodeploy.{_LAZY[name]}"), name)
