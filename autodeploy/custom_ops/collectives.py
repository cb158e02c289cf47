"""What ranks exchange. A running graph calls its group's methods of these names."""

from torch import Tensor

from autodeploy.custom_ops.registry import Arguments, custom_op
from autodeploy.errors import AutoDeployError

ALONE = "this graph is one rank's share of the model, and only `auto_deploy` starts the others"


@custom_op(fake=lambda args: args["x"].new_empty(args["x"].shape))
def all_reduce(x: Tensor) -> Tensor:
    """The sum of every rank's `x`. It may take the memory of `x`, which nothing else may read."""
    raise AutoDeployError(ALONE)


def _gathered(args: Arguments) -> Tensor:
    *leading, width = args["x"].shape
    return args["x"].new_empty((*leading, width * args["ranks"]))


@custom_op(fake=_gathered)
def all_gather(x: Tensor, ranks: int) -> Tensor:
    """Every rank's `x`, side by side in the last dimension."""
    raise AutoDeployError(ALONE)


COLLECTIVES = (all_reduce, all_gather)
