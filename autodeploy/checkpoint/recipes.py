"""Recipes: descriptions of weights that hold no weight data.

Passes rewrite recipes, and `materialize` is the only reader of tensors. A recipe writes straight
into its part of the finished weight, so fusing weights never makes a second copy on the device.
"""

import functools
import math
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.fx import GraphModule

from autodeploy.checkpoint.staging import copy_stored
from autodeploy.formats import Quantized
from autodeploy.formats.quantized import take_expert

# A checkpoint's tensors by name. Those of a file are memory-mapped: only what is copied is read.
Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Recipe(ABC):
    """Equal recipes give equal tensors, and a graph keeps one weight for them."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: ClassVar[bool] = False  # whether it stays in host memory beside a GPU

    @abstractmethod
    def fill(self, out: Tensor, tensors: Tensors) -> None:
        """Write the values into `out`, which has this shape and any strides."""

    def materialize(self, tensors: Tensors, device: torch.device) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device=device)
        self.fill(out, tensors)
        return out

    def stored_names(self) -> list[str]:
        """The checkpoint's tensors that it reads."""
        return []

    @property
    def quantized(self) -> Quantized | None:
        """If the weight can be held quantized, the recipes of its parts."""
        return None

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
        copy_stored(tensors[self.name], out)

    def stored_names(self) -> list[str]:
        return [self.name]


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
class Filled(Recipe):
    number: float

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        out.fill_(self.number)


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
class Computed(Recipe):
    """`function(*sources, *arguments)`, for a pure function that can be imported by its name."""

    function: Callable[..., Tensor]
    sources: tuple[Recipe, ...]
    arguments: tuple[Any, ...]
    # If a slice of the first source gives that slice of the result: its axis for each of ours.
    axes: tuple[int, ...] = ()

    @staticmethod
    def of(
        function: Any, shape: tuple[int, ...], dtype: torch.dtype, *sources: Recipe,
        arguments: tuple[Any, ...] = (), axes: tuple[int, ...] = (),
    ) -> "Computed":  # fmt: skip
        return Computed(sources[0].name, shape, dtype, function, sources, arguments, axes)

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        sources = [source.materialize(tensors, out.device) for source in self.sources]
        out.copy_(self.function(*sources, *self.arguments))

    def stored_names(self) -> list[str]:
        return [name for source in self.sources for name in source.stored_names()]


@dataclass(frozen=True)
class Dequantized(Recipe):
    """The weight that `parts` stand for. Passes treat it as any other, until one swaps them in."""

    parts: Quantized

    @staticmethod
    def of(name: str, parts: Quantized) -> "Dequantized":
        return Dequantized(name, parts.shape, parts.dtype, parts)

    @property
    def quantized(self) -> Quantized:
        return self.parts._replace(dtype=self.dtype)

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        parts = self.quantized.map(lambda part: part.materialize(tensors, out.device))
        for index, matrix in enumerate(out if out.ndim == 3 else [out]):
            blocks = (take_expert(parts, index) if out.ndim == 3 else parts).row_blocks()
            for block, piece in zip(blocks, matrix.split(blocks[0].shape[0]), strict=True):
                piece.copy_(block.dequantize())

    def stored_names(self) -> list[str]:
        return [name for part in self.parts.parts if part for name in part.stored_names()]


@dataclass(frozen=True)
class Concatenated(Recipe):
    parts: tuple[Recipe, ...]
    dim: int

    @staticmethod
    def of(*parts: Recipe, dim: int = 0) -> "Concatenated":
        _check_alike(parts, lambda shape: shape[:dim] + shape[dim:][1:])
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        return Concatenated(parts[0].name, tuple(shape), _widest(parts), parts, dim)

    def __post_init__(self) -> None:
        self.quantized  # noqa: B018 (it raises ValueError if the parts' formats do not merge)

    @functools.cached_property
    def quantized(self) -> Quantized | None:
        axis = self.dim % len(self.shape) - len(self.shape)
        _check_storage(self.parts, same_order=axis == -2)
        if (first := self.parts[0].quantized) is None:
            return None
        if axis == -1:
            raise ValueError(f"{self.name} is quantized, so its columns cannot be merged")
        columns = zip(*(part.quantized.parts for part in self.parts), strict=True)  # type: ignore[union-attr]
        merged = [alike[0] and self.of(*alike, dim=len(self.shape) + axis) for alike in columns]
        parts = Quantized(first.format, self.dtype, *merged)
        return parts._replace(order=first.order) if axis == -2 else parts

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        pieces = out.split([part.shape[self.dim] for part in self.parts], self.dim)
        for part, piece in zip(self.parts, pieces, strict=True):
            part.fill(piece, tensors)

    def stored_names(self) -> list[str]:
        return [name for part in self.parts for name in part.stored_names()]


@dataclass(frozen=True)
class Stacked(Concatenated):
    """`parts` along a new first dimension."""

    @staticmethod
    def of(*parts: Recipe, dim: int = 0) -> "Stacked":
        _check_alike(parts, lambda shape: shape)
        return Stacked(parts[0].name, (len(parts), *parts[0].shape), _widest(parts), parts, 0)

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        for part, piece in zip(self.parts, out, strict=True):
            part.fill(piece, tensors)


def _check_alike(parts: tuple[Recipe, ...], key: Callable[[tuple[int, ...]], object]) -> None:
    for part in parts:
        if key(part.shape) != key(parts[0].shape):
            shapes = (f"{odd.name} of shape {list(odd.shape)}" for odd in (part, parts[0]))
            raise ValueError(" cannot be merged with ".join(shapes))


def _check_storage(parts: tuple[Recipe, ...], same_order: bool) -> None:
    first = parts[0].quantized
    for part in parts:
        formats = [p.format if p else "no quantized format" for p in (part.quantized, first)]
        if formats[0] != formats[1]:
            raise ValueError(f"{part.name} is in {formats[0]}, and {parts[0].name} in {formats[1]}")
        if first and part.quantized:
            orders = part.quantized.order, first.order
            if orders[0] != orders[1] and (same_order or None in orders):
                raise ValueError(f"{part.name} and {parts[0].name} order their columns differently")


def _widest(parts: tuple[Recipe, ...]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {part.dtype for part in parts})


@dataclass(frozen=True)
class Rearranged(Recipe):
    """The values of `source` in another order."""

    source: Recipe

    @classmethod
    def of(cls, source: Recipe) -> Recipe:
        return cls(source.name, source.shape, source.dtype, source)

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        self.source.fill(out, tensors)

    def stored_names(self) -> list[str]:
        return self.source.stored_names()


@dataclass(frozen=True)
class Transposed(Rearranged):
    """With the last two dimensions swapped."""

    @classmethod
    def of(cls, source: Recipe) -> Recipe:
        if isinstance(source, Transposed):
            return replace(source.source, dtype=source.dtype)
        *leading, rows, columns = source.shape
        return cls(source.name, (*leading, columns, rows), source.dtype, source)

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        self.source.fill(out.mT, tensors)


@dataclass(frozen=True)
class Deinterleaved(Rearranged):
    """With the even entries of the second dimension before the odd ones."""

    @property
    def quantized(self) -> Quantized | None:
        parts = self.source.quantized
        return parts and parts.map(self.of, keep_order=True)

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        self.source.fill(out, tensors)
        for entry in out:  # one at a time, so the temporary copy is small
            entry.copy_(torch.cat((entry[::2], entry[1::2])))


@dataclass(frozen=True)
class OneDnnPacked(Rearranged):
    """In the blocked layout that oneDNN multiplies fastest. Nothing else can read it."""

    def materialize(self, tensors: Tensors, device: torch.device) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(super().materialize(tensors, device))


@dataclass(frozen=True)
class OnHost(Rearranged):
    """In pinned host memory, which a GPU's kernels can read."""

    on_host = True

    def materialize(self, tensors: Tensors, device: torch.device) -> Tensor:
        # Pinned in place, since torch's pinned allocator rounds sizes up to a power of two.
        out, runtime = super().materialize(tensors, torch.device("cpu")), torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(out.data_ptr(), out.nbytes, 0))
        storage = out.untyped_storage()  # the callback keeps it until it is unpinned
        weakref.finalize(out, lambda: runtime.cudaHostUnregister(storage.data_ptr()))
        return out
