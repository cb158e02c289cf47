"""Settings: their schema, `default.yaml`, and the layers that override it."""

from autodeploy.config.layers import Layers, parse_assignment
from autodeploy.config.schema import Config, Section

__all__ = ["Config", "Layers", "Section", "parse_assignment"]
