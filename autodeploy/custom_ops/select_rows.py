"""Keep the tokens whose logits are wanted."""

from torch import Tensor

from autodeploy.custom_ops.registry import custom_op


@custom_op(fake=lambda args: args["x"].new_empty((1, args["rows"].shape[0], args["x"].shape[2])))
def select_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    """Select from `x`, of shape [1, tokens, width]. None keeps every row and launches nothing."""
    return x if rows is None else x.index_select(1, rows)
