"""The builds that the tools look into, and the settings that they lay over the user's."""

from collections.abc import Mapping
from typing import Any

import torch

from autodeploy.checkpoint.source import open_checkpoint
from autodeploy.deploy import Build, Model
from autodeploy.errors import ConfigError
from autodeploy.transforms import Pipeline


def with_layers(model: Model, pipeline: Pipeline, layers: int | None) -> Pipeline:
    """Keep only the decoder's first layers."""
    if layers is None:
        return pipeline
    config = open_checkpoint(model, pipeline.config).config
    decoder = config.get_text_config()
    if layers < 1 or not hasattr(decoder, "num_hidden_layers"):
        raise ConfigError("layers must be at least 1, for a config with `num_hidden_layers`")
    limit: dict[str, Any] = {"num_hidden_layers": min(layers, decoder.num_hidden_layers)}
    nested = {name: limit for name, part in vars(config).items() if part is decoder}
    return pipeline.overridden({"model_kwargs": nested or limit})


def variant(pipeline: Pipeline, settings: Mapping[str, Any]) -> Pipeline:
    """A pipeline that the user did not ask for, so it dumps nothing and expects nothing."""
    carefree = {name: {"expect_matches": None} for name in pipeline.order}
    return pipeline.overridden({"dump_dir": None, "transforms": carefree}).overridden(settings)


def title(build: Build) -> str:
    """Such as "gpt2 in float32 on the CPU"."""
    device, dtype = build.target.device, str(build.dtype).removeprefix("torch.")
    if device.type == "cpu":
        place = "the CPU"
    elif device.index is None:  # it need not be present
        place = "a GPU of compute capability {}.{}".format(*build.target.capability or ())
    else:
        place = torch.cuda.get_device_name(device)
    return f"{build.checkpoint.name} in {dtype} on {place}"
