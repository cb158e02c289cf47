"""Running one branch of the graph beside another.

`fork` and `join` mark a branch and compute nothing. On a GPU, `schedule_streams` replaces them
with the three functions below them.
"""

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import custom_op
from autodeploy.custom_ops.step import Step


@custom_op(fake=lambda args: args["x"])
def fork(x: Tensor) -> Tensor:
    return x


@custom_op(fake=lambda args: args["results"])
def join(results: list[Tensor]) -> list[Tensor]:
    return results


def enter_side_stream(step: Step, inputs: list[Tensor]) -> tuple[Tensor, torch.cuda.Stream]:
    """Start a branch that reads `inputs`. Returns the first of them, and the stream it left."""
    main = torch.cuda.current_stream()
    step.side_stream.wait_stream(main)
    torch.cuda.set_stream(step.side_stream)
    return inputs[0], main


def leave_side_stream(main: torch.cuda.Stream, results: list[Tensor]) -> list[Tensor]:
    torch.cuda.set_stream(main)
    return results


def wait_for_side_stream(step: Step, results: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """Taking `inputs` keeps them alive until here, so the main stream cannot reuse their memory.

    The results need no such care: the side stream allocates again only after its next wait.
    """
    torch.cuda.current_stream().wait_stream(step.side_stream)
    return results
