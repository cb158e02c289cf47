"""Each token's row beside those of the tokens just before it."""

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import Arguments, custom_op
from autodeploy.custom_ops.step import StateSite, Step, carried


def recent_state(args: Arguments) -> StateSite:
    """A request's latest rows, oldest first."""
    return StateSite((args["count"] - 1, args["x"].shape[2]), args["x"].dtype)


def _fake(args: Arguments) -> Tensor:
    x = args["x"]
    return x.new_empty(*x.shape[:2], args["count"], x.shape[2])


@custom_op(fake=_fake, syncs=True)
def recent(x: Tensor, count: int, state: Tensor | None = None, step: Step | None = None) -> Tensor:
    """`x` [1, tokens, width] as [1, tokens, count, width], with zeros before a sequence starts."""
    out = x.new_zeros(x.shape[1], count, x.shape[2])
    for tokens, past in carried(recent_state({"x": x, "count": count}), x, state, step):
        rows = torch.cat((past, x[0, tokens]))
        out[tokens] = rows.unfold(0, count, 1).mT
        past.copy_(rows[len(rows) - len(past) :])
    return out[None]
