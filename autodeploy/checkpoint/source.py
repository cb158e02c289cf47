"""Opening a hub id, a folder or a transformers model as a `Checkpoint`."""

import difflib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedModel

from autodeploy.checkpoint.files import locate, open_tensors
from autodeploy.checkpoint.quantization.scheme import Scheme, read_scheme
from autodeploy.checkpoint.recipes import Tensors
from autodeploy.config import Config
from autodeploy.errors import CheckpointError, ConfigError, UnsupportedModelError

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Any  # transformers' config, with `model_kwargs` applied
    generation_config: GenerationConfig
    folder: Path | None  # None if the user passed a model object
    model: PreTrainedModel | None  # that object, which is only ever read
    lost_layers: bool  # whether `model_kwargs` left the model fewer layers than are stored
    scheme: Scheme

    def open_tensors(self) -> Tensors:
        if self.model is None:
            assert self.folder is not None
            return open_tensors(self.name, self.folder)
        tensors = self.model.state_dict()
        for name, tensor in tensors.items():
            if tensor.is_meta:
                raise CheckpointError(f"{name} is on the meta device, so it has no values")
        return tensors

    def load_tokenizer(self, settings: Config) -> Any:
        """The checkpoint's tokenizer, or None. A model object's is found where it came from."""
        folder = self.folder
        if self.model is not None and self.model.name_or_path:
            with suppress(CheckpointError):
                folder = locate(self.model.name_or_path)
        if folder is None or not any((folder / name).exists() for name in TOKENIZER_FILES):
            return None
        with _reading(f"the tokenizer of {self.name}"):
            arguments = {"trust_remote_code": settings.trust_remote_code}
            tokenizer = AutoTokenizer.from_pretrained(
                folder, **arguments | settings.tokenizer_kwargs
            )
        if len(tokenizer) <= len(tokenizer.get_added_vocab()):
            raise CheckpointError(f"the tokenizer of {self.name} is missing its vocabulary file")
        return tokenizer


def open_checkpoint(model: object, settings: Config) -> Checkpoint:
    lost_layers, scheme = False, Scheme()
    if isinstance(model, PreTrainedModel):
        if settings.model_kwargs:
            raise ConfigError("model_kwargs cannot change a model object; pass its id or folder")
        name, folder, config = type(model).__name__, None, model.config
        generation_config = getattr(model, "generation_config", None)
        if getattr(config, "quantization_config", None):  # its layers are the quantizer's own
            raise UnsupportedModelError(f"this {name} is quantized; pass its id or folder instead")
    elif isinstance(model, str | os.PathLike) and os.fspath(model):
        name, model = os.fspath(model), None
        folder = locate(name)
        config, generation_config = _read_config(name, folder, settings), None
        stored_layers = _layer_count(config)
        _override(config, settings.model_kwargs, "model_kwargs")
        lost_layers, scheme = _layer_count(config) < stored_layers, read_scheme(config, folder)
        if (folder / "generation_config.json").exists():
            with _reading(f"generation_config.json of {name}"):
                generation_config = GenerationConfig.from_pretrained(folder)
    else:
        raise CheckpointError(f"expected a hub id, a folder or a transformers model, not {model!r}")
    generation_config = generation_config or GenerationConfig.from_model_config(config)
    return Checkpoint(name, config, generation_config, folder, model, lost_layers, scheme)


def _read_config(name: str, folder: Path, settings: Config) -> Any:
    if not (folder / "config.json").exists():
        raise CheckpointError(f"{name} has no config.json")
    with _reading(f"config.json of {name}"):
        return AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)


def _layer_count(config: Any) -> int:
    count = getattr(config.get_text_config(), "num_hidden_layers", None)
    return count if isinstance(count, int) else 0


def _override(config: Any, values: dict[str, Any], path: str) -> None:
    for key, value in values.items():
        if not hasattr(config, key):
            (nearest,) = difflib.get_close_matches(key, list(config.to_dict()), n=1, cutoff=0)
            raise ConfigError(f"{path}.{key} is not in the model's config; nearest: {nearest!r}")
        current = getattr(config, key)
        if isinstance(value, dict) and hasattr(current, "to_dict"):
            _override(current, value, f"{path}.{key}")
            continue
        if isinstance(value, dict) and isinstance(current, dict):
            # RoPE's kind has two spellings, and the stored `rope_type` would hide a new `type`.
            kind = (
                {"rope_type": value["type"]} if "type" in value and "rope_type" in current else {}
            )
            value = current | kind | value
        try:
            setattr(config, key, value)
        except Exception as error:  # config fields validate themselves, each in its own way
            raise ConfigError(f"{path}.{key}: {' '.join(str(error).split())}") from error


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers raises nearly any type for a malformed file
        raise CheckpointError(f"cannot read {what}: {error}") from error
