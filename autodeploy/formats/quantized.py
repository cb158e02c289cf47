"""A quantized matrix, and the weights that it stands for."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from autodeploy.formats.codes import E4M3, e4m3_values, fp4_values, int4_values

BLOCK_VALUES = 1 << 19  # dequantized at once on a CPU, so that they stay in its cache


class Format(NamedTuple):
    name: Literal["fp8", "nvfp4", "mxfp4", "int4"]
    group: int | None = None  # the columns that share one of `scales`, if there are any
    fp8_inputs: bool = False  # whether many tokens may be rounded to FP8, for its tensor cores

    def __str__(self) -> str:
        grouped = self.group and self.name in ("fp8", "int4")
        name = "weight-only fp8" if self.name == "fp8" and not self.fp8_inputs else self.name
        return name + f" in groups of {self.group}" * bool(grouped)


FP8, NVFP4, MXFP4 = Format("fp8", None, True), Format("nvfp4", 16), Format("mxfp4", 32)


class Quantized(NamedTuple):
    """`W[n, order[k]] = (value(codes[n, k]) - zeros[n, g]) * scales[n, g] * row_scales[n]`.

    `g` is `k // group`, a part that is None drops out, and experts add a leading dimension.
    The parts are tensors; before that they are recipes, and then the graph's nodes.

    format  codes              scales                         zeros  row_scales
    fp8     uint8 e4m3 [N, K]  float32, if it has groups             float32, if it has none
    nvfp4   int32 [N, K / 8]   uint8 e4m3                            float32
    mxfp4   int32 [N, K / 8]   uint8, for 2 ** (byte - 127)
    int4    int32 [N, K / 8]   any float                      uint8
    """

    format: Format
    dtype: torch.dtype  # of the weights that it stands for
    codes: Any
    scales: Any = None
    zeros: Any = None
    row_scales: Any = None
    order: Any = None  # int32 [K], where a group's columns are not neighbours

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, width = self.codes.shape
        return *leading, width * (1 if self.format.name == "fp8" else 8)

    @property
    def parts(self) -> tuple[Any, ...]:
        return self[2:]

    def map(self, function: Callable[[Any], Any], keep_order: bool = False) -> "Quantized":
        """Apply `function` to each part. One that moves rows must keep the order of columns."""
        *by_row, order = self.parts
        by_row = [None if part is None else function(part) for part in by_row]
        order = order if keep_order or order is None else function(order)
        return Quantized(self.format, self.dtype, *by_row)._replace(order=order)

    def dequantize(self) -> Tensor:
        name, group, _ = self.format
        decode = {"fp8": e4m3_values, "int4": int4_values}.get(name, fp4_values)
        values, width = decode(self.codes), self.shape[-1]
        factors = self.factors()
        if group is not None:
            values = (
                torch.nn.functional.pad(values, (0, -width % group)) if width % group else values
            )
            values = values.unflatten(-1, (-1, group))
            values = values if self.zeros is None else values.sub_(self.zeros[..., None])
            values = values.mul_(factors[..., None]).flatten(-2)[..., :width]
        else:
            values = values.mul_(factors)
        if self.order is not None:
            places = self.order[..., None, :].long().expand(values.shape)
            values = torch.empty_like(values).scatter_(-1, places, values)
        return values.to(self.dtype)

    def row_blocks(self) -> list["Quantized"]:
        """A matrix in pieces, so that it need never be dequantized whole."""
        rows, width = self.shape
        size = max(1, BLOCK_VALUES * (64 if self.codes.is_cuda else 1) // width)
        return [take_rows(self, slice(start, start + size)) for start in range(0, rows, size)]

    def factors(self) -> Tensor:
        """What multiplies each group, or each row if there are none: float32 [N, groups]."""
        rows = 1.0 if self.row_scales is None else self.row_scales[..., None]
        if self.format.name == "nvfp4":
            return self.scales.view(E4M3).float() * rows
        if self.format.name == "mxfp4":
            return torch.exp2(self.scales.float() - 127)
        return rows if self.scales is None else self.scales.float()  # type: ignore[return-value]


# A weight as an op takes it.
type Matrix = Tensor | Quantized


def bits_per_weight(matrix: Matrix) -> int:
    if isinstance(matrix, Quantized):
        return 8 if matrix.format.name == "fp8" else 4
    return 8 * matrix.dtype.itemsize


def take_rows(matrix: Quantized, rows: slice | Tensor) -> Quantized:
    return matrix.map(lambda part: part[rows], keep_order=True)


def take_expert(weight: Any, expert: int) -> Any:
    return (
        weight.map(lambda part: part[expert]) if isinstance(weight, Quantized) else weight[expert]
    )
