"""From an unmodified transformers model to a canonical graph."""

from autodeploy.export.exporter import Exported, export_model

__all__ = ["Exported", "export_model"]
