"""Moving a checkpoint's tensors to the device."""

import torch
from torch import Tensor

STAGED_BYTES = 32 << 20


def copy_stored(source: Tensor, out: Tensor) -> None:
    """To a GPU it goes through pinned memory, which all cores fill while earlier pieces travel."""
    if not (out.is_cuda and source.is_cpu and source.numel() > 1):
        out.copy_(source)
        return
    rows = max(1, STAGED_BYTES * len(source) // source.nbytes)
    for piece, place in zip(source.split(rows), out.split(rows), strict=True):
        staged = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True).copy_(piece)
        place.copy_(staged, non_blocking=True)
