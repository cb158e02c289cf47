"""Copies between host and device that do not make the host wait."""

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return _staged(array, device).to(device, non_blocking=True)


def upload_into(memory: Tensor, array: np.ndarray) -> Tensor:
    """Fill the start of `memory`, and return that part."""
    return memory[: len(array)].copy_(_staged(array, memory.device), non_blocking=True)


def _staged(array: np.ndarray, device: torch.device) -> Tensor:
    """Pinned memory from torch's allocator is not handed out again while a copy reads it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """Start a copy. It may be read once an event recorded after this call has passed."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def on_device(device: torch.device) -> torch.cuda.device:
    """Make `device` current, which is where Triton launches. It does nothing for a CPU."""
    return torch.cuda.device(device if device.type == "cuda" else -1)
