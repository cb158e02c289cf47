"""Recipes: descriptions of weights that hold no weight data.

Passes rewrite recipes, and `materialize` is the only reader of tensors. A recipe writes straight
into its part of the finished weight, so fusing weights never makes a second copy on the device.
"""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule

# A checkpoint's tensors by name. Those of a file are memory-mapped: only what is copied is read.
Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Recipe(ABC):
    """Equal recipes give equal tensors, and a graph keeps one weight for them."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def fill(self, out: Tensor, tensors: Tensors) -> None:
        """Write the values into `out`, which has this shape and any strides."""

    def materialize(self, tensors: Tensors, device: torch.device) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device=device)
        self.fill(out, tensors)
        return out

    @property
    def label(self) -> str:
        """What the weight is called in a graph."""
        return self.name if type(self) is Stored else f"{self.name}_{type(self).__name__.lower()}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Stored(Recipe):
    """The checkpoint's tensor `name`, cast to `dtype`."""

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        out.copy_(tensors[self.name])


@dataclass(frozen=True)
class Random(Recipe):
    """Normal draws seeded by `name`, so that they do not depend on which passes ran."""

    mean: float
    std: float

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        generator = torch.Generator(out.device).manual_seed(zlib.crc32(self.name.encode()))
        draws = out if out.is_contiguous() else out.new_empty(self.shape)
        out.copy_(draws.normal_(self.mean, self.std, generator=generator))


@dataclass(frozen=True)
class Zeros(Recipe):
    def fill(self, out: Tensor, tensors: Tensors) -> None:
        out.zero_()


@dataclass(frozen=True)
class Constant(Recipe):
    """A small tensor that the model computes from its config, such as RoPE's frequencies."""

    data: bytes

    @staticmethod
    def of(name: str, tensor: Tensor) -> "Constant":
        data = tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return Constant(name, tuple(tensor.shape), tensor.dtype, data)

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        if self.data:
            out.copy_(torch.frombuffer(bytearray(self.data), dtype=self.dtype).view(self.shape))


@dataclass(frozen=True)
class Table(Recipe):
    """What `program`, a function of positions [1, T], gives for each of `shape[0]` positions."""

    program: GraphModule

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        out.copy_(self.program(torch.arange(self.shape[0])[None]).reshape(self.shape))


@dataclass(frozen=True)
class Concatenated(Recipe):
    """`parts`, joined along the first dimension."""

    parts: tuple[Recipe, ...]

    @staticmethod
    def of(*parts: Recipe) -> "Concatenated":
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return Concatenated(parts[0].name, shape, parts[0].dtype, parts)

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        for part, rows in zip(self.parts, out.split([p.shape[0] for p in self.parts]), strict=True):
            part.fill(rows, tensors)


@dataclass(frozen=True)
class Transposed(Recipe):
    matrix: Recipe

    @staticmethod
    def of(matrix: Recipe) -> "Transposed":
        return Transposed(matrix.name, matrix.shape[::-1], matrix.dtype, matrix)

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        self.matrix.fill(out.T, tensors)


@dataclass(frozen=True)
class OneDnnPacked(Recipe):
    """`matrix` in the blocked layout that oneDNN multiplies fastest. Nothing else can read it."""

    matrix: Recipe

    @staticmethod
    def of(matrix: Recipe) -> "OneDnnPacked":
        return OneDnnPacked(matrix.name, matrix.shape, matrix.dtype, matrix)

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        self.matrix.fill(out, tensors)

    def materialize(self, tensors: Tensors, device: torch.device) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(super().materialize(tensors, device))
