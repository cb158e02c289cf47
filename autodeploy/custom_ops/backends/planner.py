"""The part of a backend that runs once a step, on the host, for all layers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import torch

from autodeploy.custom_ops.paged_attention import AttentionSite
from autodeploy.custom_ops.paged_mla_attention import LatentSite
from autodeploy.custom_ops.step import Step, StepShape

Site = AttentionSite | LatentSite


class BasePlanner(ABC):
    """Owns a backend's buffers for one block table of one deployed model."""

    def __init__(
        self,
        sites: Sequence[Site],
        tokens_per_block: int,
        max_batch_size: int,
        device: torch.device,
    ) -> None:
        self.sites = set(sites)
        self.tokens_per_block = tokens_per_block
        self.max_batch_size = max_batch_size
        self.device = device

    def beside(self, sites: Sequence[Site]) -> Self:
        """A planner for another of the model's block tables."""
        return type(self)(sites, self.tokens_per_block, self.max_batch_size, self.device)

    @abstractmethod
    def can_capture(self, shape: StepShape) -> bool:
        """Whether the op can run in a CUDA graph for steps of this shape."""

    @abstractmethod
    def plan(self, step: Step, captured: bool) -> Any:
        """Return `step.plan`. For a captured shape, device memory must keep its addresses."""
