"""The logprobs of given tokens, and of the likeliest ones beside them."""

import torch
from torch import Tensor

from autodeploy.custom_ops.registry import custom_op, triton_implementation

ROW_BLOCK = 64  # rows softmaxed at once, which bounds the scratch memory


@custom_op(triton_implementation("kernels.scores"), fake=lambda args: None)
def score_tokens(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Ids and float32 logprobs, both [rows, 1 + count], and the rank of each of `tokens` [rows].

    Column 0 is the row's own token. The likeliest follow, in order.
    """
    blocks = []
    for rows, own in zip(logits.split(ROW_BLOCK), tokens[:, None].split(ROW_BLOCK), strict=True):
        ids = torch.cat((own, rows.topk(count).indices), 1)
        logprobs = rows.log_softmax(-1, dtype=torch.float32).gather(1, ids)
        blocks.append((ids, logprobs, (rows > rows.gather(1, own)).sum(1) + 1))
    ids, logprobs, ranks = map(torch.cat, zip(*blocks, strict=True))
    return ids, logprobs, ranks
