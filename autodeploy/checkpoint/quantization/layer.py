"""One quantized layer's stored tensors, checked as a reader takes them."""

import re
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from autodeploy.checkpoint.recipes import Recipe, Stored, Tensors
from autodeploy.errors import CheckpointError

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Shape = tuple[int | None, ...]  # None allows any size


class Layer:
    def __init__(self, key: str, prefix: str, tensors: Tensors, unread: dict[str, Recipe]) -> None:
        """`key` holds the codes, and the layer's names start with `prefix`."""
        self.key, self._prefix, self._tensors, self._unread = key, prefix, tensors, unread

    def name(self, suffix: str) -> str:
        """The shards of a large table may share one scale."""
        own, shared = self._prefix + suffix, re.sub(r"shard_\d+\.$", "", self._prefix) + suffix
        return shared if own not in self._tensors and shared in self._tensors else own

    def find(self, suffix: str) -> Tensor | None:
        return self._tensors.get(self.name(suffix))

    def take(self, suffix: str, dtypes: Collection[torch.dtype], *shapes: Shape) -> Recipe:
        """The tensor as it is stored. It must have one of `dtypes`, and of `shapes` if any."""
        name, tensor = self.name(suffix), self.find(suffix)
        if tensor is None:
            stored = self._tensors[self.key].dtype
            raise CheckpointError(f"{self.key} is stored as {stored}, but there is no {name}")
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise CheckpointError(
                f"{name} is stored as {tensor.dtype}, but its format has {wanted}"
            )
        if shapes and not any(_fits(tensor.shape, shape) for shape in shapes):
            wanted = " or ".join(str(list(shape)).replace("None", "any") for shape in shapes)
            raise self.misshapen(suffix, f"its format needs {wanted}")
        self._unread.pop(name, None)
        return Stored(name, tuple(tensor.shape), tensor.dtype)

    def read(self, suffix: str, dtypes: Collection[torch.dtype], shape: Shape) -> Tensor:
        """The values of a small tensor that describes the layout."""
        return self._tensors[self.take(suffix, dtypes, shape).name]

    def take_scalar(self, suffix: str) -> Recipe:
        return replace(self.take(suffix, FLOATS, (), (1,), (1, 1)), dtype=torch.float32)

    def discard(self, *suffixes: str) -> None:
        for suffix in suffixes:
            self._unread.pop(self._prefix + suffix, None)

    def misshapen(self, suffix: str, problem: str) -> CheckpointError:
        name = self.name(suffix)
        return CheckpointError(f"{name} has shape {list(self._tensors[name].shape)}, but {problem}")


def _fits(found: torch.Size, wanted: Shape) -> bool:
    return len(found) == len(wanted) and all(
        w in (None, f) for f, w in zip(found, wanted, strict=True)
    )
