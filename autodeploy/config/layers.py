"""Merging layers of settings, and errors that name the layer at fault."""

import copy
import difflib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from autodeploy.config.compatibility import translate
from autodeploy.config.reader import parse_yaml, read_settings
from autodeploy.errors import ConfigError

KeyPath = Sequence[str | int]

# A YAML file, or its contents as a mapping.
Source = str | os.PathLike[str] | Mapping[str, Any]

DEFAULTS = Path(__file__).with_name("default.yaml")


class _Plugins(BaseModel):
    plugins: list[Path]


class Layers:
    """`default.yaml`, then the user's sources in order, then keywords. Later layers win."""

    def __init__(
        self,
        sources: Source | Sequence[Source] | None = None,
        keywords: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(sources, list | tuple):
            sources = [] if sources is None else [sources]  # type: ignore[list-item]
        self._layers = [_load(source) for source in (DEFAULTS, *sources, keywords or {})]

    @property
    def merged(self) -> dict[str, Any]:
        return functools.reduce(_merge, (settings for _, settings in self._layers), {})

    def plugins(self) -> list[Path]:
        """They are read first, since they decide which passes and options exist."""
        return self.validate(_Plugins).plugins

    def overridden(self, settings: Mapping[str, Any]) -> "Layers":
        other = copy.copy(self)
        other._layers = [*self._layers, _load(settings)]
        return other

    def translated(self, is_ours: Callable[[KeyPath], bool]) -> "Layers":
        """With the keys of NVIDIA's AutoDeploy turned into ours."""
        other = copy.copy(self)
        other._layers = [(at, translate(settings, at, is_ours)) for at, settings in self._layers]
        return other

    def validate[Model: BaseModel](self, model: type[Model], path: KeyPath = ()) -> Model:
        """The merged settings under `path`, as `model`."""
        settings = _find(self.merged, path)[1]
        try:
            return model.model_validate({} if settings is None else settings)
        except ValidationError as errors:
            error = errors.errors()[0]
        location = (*path, *error["loc"])
        if error["type"] in ("extra_forbidden", "invalid_key"):
            section: Any = model
            for key in error["loc"][:-1]:
                section = section.model_fields[key].annotation
            raise self.unknown(location, "setting", section.model_fields)
        problem = error["msg"].removeprefix("Value error, ")
        if error["type"] in ("model_type", "dict_type"):
            problem = "input should be a mapping of `key: value`"
        raise self.error(location, f"{problem[0].lower()}{problem[1:]}, not {error['input']!r}")

    def error(self, path: KeyPath, problem: str) -> ConfigError:
        """An error that names the last layer to set `path`, or as much of it as any layer sets."""
        origin, _ = max(reversed(self._layers), key=lambda layer: _find(layer[1], path)[0])
        return ConfigError(f"{origin}: {'.'.join(map(str, path))}: {problem}")

    def unknown(self, path: KeyPath, kind: str, valid: Iterable[str]) -> ConfigError:
        (nearest,) = difflib.get_close_matches(str(path[-1]), list(valid), n=1, cutoff=0)
        return self.error(path, f"unknown {kind}; the nearest valid name is {nearest!r}")


def parse_assignment(assignment: str) -> dict[str, Any]:
    """Turn `a.b=c` into a layer. The value is YAML."""
    key, equals, text = assignment.partition("=")
    if not equals or not key:
        raise ConfigError(f"--set takes KEY=VALUE, not {assignment!r}")
    value = parse_yaml(text, f"--set {key}")
    for part in reversed(key.strip().split(".")):
        value = {part: value}
    return dict(value)


def _load(source: object) -> tuple[str, Mapping[str, Any]]:
    if isinstance(source, Mapping):
        return "overrides", source
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"config takes YAML files and mappings, not {type(source).__name__}")
    path = Path(os.path.expanduser(source))
    settings = read_settings(path)
    if settings.get("plugins", ()) is None:  # as when its only entry is commented out
        del settings["plugins"]
    if isinstance(plugins := settings.get("plugins"), list):  # relative to the file naming them
        settings["plugins"] = [path.parent / os.path.expanduser(str(name)) for name in plugins]
    return str(path), settings


def _merge(base: dict[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in override.items():
        if isinstance(merged.get(key), Mapping) and isinstance(value, Mapping | None):
            value = _merge(merged[key], value or {})  # an empty section changes nothing
        merged[key] = value
    return merged


def _find(settings: Any, path: KeyPath) -> tuple[int, Any]:
    """How many keys of `path` lead somewhere in `settings`, and the value that they reach."""
    for depth, key in enumerate(path):
        if not isinstance(settings, Mapping) or key not in settings:
            return depth, None
        settings = settings[key]
    return len(path), settings
