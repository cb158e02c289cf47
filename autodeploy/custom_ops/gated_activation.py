"""The middle of a gated MLP: SwiGLU and GeGLU."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.registry import custom_op, triton_implementation

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


@custom_op(
    triton_implementation("kernels.activation"),
    fake=lambda args: args["gate"].new_empty(args["gate"].shape),
)
def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](gate) * up
