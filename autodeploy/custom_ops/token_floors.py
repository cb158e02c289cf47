"""Top-k, top-p and min-p, reduced to one number a row: the smallest logit that may be drawn."""

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import HALF_DTYPES, Arguments, custom_op, triton_implementation

ROW_BLOCK = 64  # rows sorted at once


def _check_width(args: Arguments) -> str | None:
    return None if args["logits"].dtype in HALF_DTYPES else "it counts 16-bit values"


@custom_op(
    triton_implementation("kernels.floors", _check_width), fake=lambda args: args["filters"][:, 0]
)
def token_floors(logits: Tensor, filters: Tensor) -> Tensor:
    """`filters` is float32 [rows, 4]: temperature, top_k (0 for all), top_p and min_p.

    Top-p applies to what top-k leaves, after temperature. Tokens that tie with a floor are kept.
    """
    floors = []
    for rows, settings in zip(logits.split(ROW_BLOCK), filters.split(ROW_BLOCK), strict=True):
        temperature, top_k, top_p, min_p = settings.T[:, :, None]
        ordered = rows.sort(descending=True).values.float()
        kth = ordered.gather(1, (top_k.long() - 1) % logits.shape[1])
        weights = torch.exp((ordered - ordered[:, :1]) / temperature.clamp(min=1e-30))
        masses = (weights * (ordered >= kth)).cumsum(1)
        nucleus = (masses - weights < top_p * masses[:, -1:]) | (top_p == 1)
        kept = (ordered >= kth) & nucleus & (weights >= min_p)
        floors.append(ordered.masked_fill(~kept, torch.inf).amin(1).minimum(ordered[:, 0]))
    return torch.cat(floors)
