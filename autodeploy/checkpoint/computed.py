"""A recipe for a small weight that the model computes from others on every forward pass."""

from dataclasses import dataclass

from torch import Tensor
from torch.fx import GraphModule

from autodeploy.checkpoint.recipes import Recipe, Tensors


@dataclass(frozen=True)
class Computed(Recipe):
    """What `program` gives for `sources`, on the CPU."""

    program: GraphModule
    sources: tuple[Recipe, ...]

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        out.copy_(self.program(*(s.materialize(tensors, out.device).cpu() for s in self.sources)))

    def stored_names(self) -> list[str]:
        return [name for source in self.sources for name in source.stored_names()]
