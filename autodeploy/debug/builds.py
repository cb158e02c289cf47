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
    layers = min(layers, decoder.num_hidden_layers)
    limits: list[dict[str, Any]] = [{"num_hidden_layers": layers}]
    if kinds := getattr(decoder, "layer_types", None):  # some configs only count these
        limits.append({"layer_types": kinds[:layers]})
    for limit in limits:
        nested = {name: limit for name, part in vars(config).items() if part is decoder}
        cut = pipeline.overridden({"model_kwargs": nested or limit})
        if open_checkpoint(model, cut.config).config.get_text_config().num_hidden_layers == layers:
            return cut
    raise ConfigError(f"this config cannot be cut to {layers} layers; change it with model_kwargs")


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
