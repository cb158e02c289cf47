"""Finding a model's folder, and opening its safetensors files."""

import json
import os
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from autodeploy.errors import CheckpointError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py"]


def locate(model: str, patterns: list[str] = SMALL_FILES) -> Path:
    """The folder that `model` names. For a hub id, the files matching `patterns` are fetched."""
    path = os.path.expanduser(model)  # unlike pathlib, os.path raises for no string
    if os.path.isdir(path):
        return Path(path)
    if os.path.exists(path):
        raise CheckpointError(f"{model} is a file; pass the folder that holds config.json")
    try:
        return Path(
            huggingface_hub.snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*")
        )
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        cause = " ".join(str(error).split())
        raise CheckpointError(
            f"{model!r} is not a folder, and cannot be fetched from the Hugging Face Hub: {cause}"
        ) from error


def open_tensors(model: str, folder: Path) -> dict[str, Tensor]:
    """Map every tensor of the checkpoint into memory. No tensor data is read."""
    sharded = (folder / INDEX).exists() and not (folder / WEIGHTS).exists()
    shards = _read_index(folder / INDEX) if sharded else [WEIGHTS]
    locate(model, shards)
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        if not (folder / shard).is_file():
            advice = "" if sharded else "; weights must be safetensors, as `save_pretrained` writes"
            raise CheckpointError(f"{model} has no file {shard}{advice}")
        try:
            contents = load_file(folder / shard)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{folder / shard} is damaged or incomplete: {error}") from error
        if repeated := tensors.keys() & contents.keys():
            raise CheckpointError(f"{min(repeated)} is in {shard} and in another shard as well")
        tensors |= contents
    return tensors


def _read_index(path: Path) -> list[str]:
    try:
        shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        outside = [shard for shard in shards if Path(shard).name != shard]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path} is not a safetensors index: {error!r}") from error
    if outside:
        raise CheckpointError(f"{path} names {outside[0]}, which is not a file of its folder")
    return shards
