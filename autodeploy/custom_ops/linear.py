"""A linear layer with an optional prologue and epilogue."""

import math

import torch
from torch import Tensor

from autodeploy.custom_ops.gated_activation import ACTIVATIONS, gated_activation
from autodeploy.custom_ops.registry import (
    Arguments,
    Implementation,
    Scratch,
    Support,
    custom_op,
    triton_implementation,
)
from autodeploy.custom_ops.rms_norm import Norm, rms_norm
from autodeploy.custom_ops.weights import kernel_objection, multiply
from autodeploy.formats import Matrix, Quantized


def _fake(args: Arguments) -> Tensor | tuple[Tensor, Tensor]:
    x, width = args["x"], args["weight"].shape[0] // (2 if args["gated"] else 1)
    y = x.new_empty((*x.shape[:-1], width))
    return y if args["addend"] is None else (y, x.new_empty(x.shape))


def _scratch(args: Arguments) -> Scratch:
    """A quantized weight is expanded for a product with many tokens."""
    weight = args["weight"]
    expanded = isinstance(weight, Quantized) * math.prod(weight.shape) * weight.dtype.itemsize
    return Scratch(fixed=expanded)


def _lacks_onednn(args: Arguments) -> str | None:
    if any(isinstance(x, Quantized) for x in (args.get("weight"), *args.get("experts", ()))):
        return "it reads no quantized weights"
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return None if x86 and torch.backends.mkldnn.is_available() else "it needs oneDNN and AVX2"


ONEDNN_SUPPORT = Support("cpu", dtypes=(torch.float32,), check=_lacks_onednn)


@custom_op(
    triton_implementation("kernels.linear", lambda args: kernel_objection(args["weight"], True)),
    Implementation("onednn", f"{__package__}.onednn", ONEDNN_SUPPORT, packs_weight=True),
    fake=_fake,
    scratch=_scratch,
)
def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    norm: Norm | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `activation(norm(x + addend) @ weight.T + bias) + residual`, each part optional.

    With `gated`, the weight's first half is the gate and its second half the up projection.
    With `addend`, which needs `norm`, the sum is returned as a second result.
    """
    normed, total = prologue(x, addend, norm)
    y = epilogue(multiply(normed, weight, bias), activation, gated, residual)
    return y if addend is None else (y, total)


def prologue(x: Tensor, addend: Tensor | None, norm: Norm | None) -> tuple[Tensor, Tensor]:
    total = x if addend is None else x + addend
    return total if norm is None else rms_norm(total, norm), total


def epilogue(y: Tensor, activation: str | None, gated: bool, residual: Tensor | None) -> Tensor:
    if activation is not None and gated:
        gate, up = y.chunk(2, -1)
        y = gated_activation(gate, up, activation)
    elif activation is not None:
        y = ACTIVATIONS[activation](y)
    return y if residual is None else y + residual
