"""Parts of weights. A slice moves down to the stored tensors, so that only it is read."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from autodeploy.checkpoint.recipes import (
    Computed,
    Concatenated,
    Deinterleaved,
    Dequantized,
    Filled,
    Rearranged,
    Recipe,
    Stacked,
    Stored,
    Tensors,
    Transposed,
)
from autodeploy.checkpoint.staging import copy_stored
from autodeploy.formats import Quantized

KERNEL_COLUMNS = 16  # kernels read quantized rows in multiples of this


@dataclass(frozen=True)
class Sliced(Rearranged):
    """Consecutive entries of one dimension."""

    dim: int
    start: int

    def fill(self, out: Tensor, tensors: Tensors) -> None:
        stored = isinstance(self.source, Stored)
        whole = tensors[self.name] if stored else self.source.materialize(tensors, out.device)
        copy_stored(whole.narrow(self.dim, self.start, self.shape[self.dim]), out)


def sliced(whole: Recipe, dim: int, start: int, stop: int) -> Recipe:
    """Entries `start` to `stop` of a dimension. ValueError if that cuts a quantized block."""
    if stop - start == whole.shape[dim]:
        return whole
    shape = (*whole.shape[:dim], stop - start, *whole.shape[dim + 1 :])
    match whole:
        case Filled():
            return replace(whole, shape=shape)
        case Stacked(parts=parts) if dim == 0:
            return replace(whole, shape=shape, parts=parts[start:stop])
        case Concatenated():
            return replace(whole, shape=shape, parts=_of_parts(whole, dim, start, stop))
        case Transposed(source=source):
            last = len(shape) - 1
            swapped = {last: last - 1, last - 1: last}.get(dim, dim)
            return replace(whole, shape=shape, source=sliced(source, swapped, start, stop))
        case Deinterleaved(source=source) if dim != 1:
            return replace(whole, shape=shape, source=sliced(source, dim, start, stop))
        case Dequantized():
            return replace(whole, shape=shape, parts=_of_quantized(whole, dim, start, stop))
        case Computed(sources=(first, *others), axes=axes) if axes:
            size, scaled = whole.shape[dim], first.shape[axes[dim]]
            if start * scaled % size == stop * scaled % size == 0:
                first = sliced(first, axes[dim], start * scaled // size, stop * scaled // size)
                return replace(whole, shape=shape, sources=(first, *others))
    if whole.quantized:
        raise ValueError(f"{whole.name} is quantized, in an order that cannot be split")
    return Sliced(whole.name, shape, whole.dtype, whole, dim, start)


def sliced_halves(whole: Recipe, start: int, stop: int) -> Recipe:
    """The same rows of the experts' gates and of their up projections."""
    if isinstance(whole, Deinterleaved):
        return Deinterleaved.of(sliced(whole.source, 1, 2 * start, 2 * stop))
    halves = (sliced(whole, 1, at + start, at + stop) for at in (0, whole.shape[1] // 2))
    return Concatenated.of(*halves, dim=1)


def _of_parts(whole: Concatenated, dim: int, start: int, stop: int) -> tuple[Recipe, ...]:
    if isinstance(whole, Stacked):
        return tuple(sliced(part, dim - 1, start, stop) for part in whole.parts)
    if dim != whole.dim % len(whole.shape):
        return tuple(sliced(part, dim, start, stop) for part in whole.parts)
    pieces = []
    for part in whole.parts:
        size = part.shape[dim]
        if start < size and stop > 0:
            pieces.append(sliced(part, dim, max(start, 0), min(stop, size)))
        start, stop = start - size, stop - size
    return tuple(pieces)


def _of_quantized(whole: Dequantized, dim: int, start: int, stop: int) -> Quantized:
    parts, last, width = whole.parts, len(whole.shape) - 1, whole.shape[-1]
    if dim < last:
        return parts.map(lambda part: sliced(part, dim, start, stop), keep_order=dim == last - 1)
    if parts.order is not None:
        raise ValueError(f"the columns of {whole.name} are reordered (`desc_act`)")
    group = parts.format.group
    if group == width:  # a row's one scale serves any part of it
        parts, group = parts._replace(format=parts.format._replace(group=stop - start)), None
    block = math.lcm(group or 1, KERNEL_COLUMNS)
    if start % block or stop % block:
        raise ValueError(f"{stop - start} of {width} columns are not whole blocks of {block}")

    def columns(part: Recipe | None, each: int | None) -> Recipe | None:
        return sliced(part, dim, start // each, stop // each) if part and each else part

    return parts._replace(
        codes=columns(parts.codes, width // parts.codes.shape[-1]),
        scales=columns(parts.scales, group),
        zeros=columns(parts.zeros, group),
    )
