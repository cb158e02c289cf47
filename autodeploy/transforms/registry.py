"""How a function becomes a pass that YAML can name."""

import enum
import functools
import importlib
import pkgutil
import runpy
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from autodeploy.config import Section
from autodeploy.errors import ConfigError


class Stage(enum.IntEnum):
    PATTERN_MATCHER = enum.auto()
    CACHE_INIT = enum.auto()
    FUSION = enum.auto()
    WEIGHT_LOAD = enum.auto()
    COMPILE = enum.auto()


class PassOptions(Section):
    """What every pass accepts. A pass with options of its own subclasses this."""

    enabled: bool = True
    expect_matches: NonNegativeInt | None = None
    before: str | None = None
    after: str | None = None


@dataclass(frozen=True)
class Pass:
    run: Callable[[Any], None]  # takes a Job
    stage: Stage
    options: type[PassOptions]
    required: bool  # the engine cannot serve a graph without it

    @property
    def name(self) -> str:
        return self.run.__name__


_REGISTERED: dict[str, Pass] = {}

# While a plugin's file runs, its passes go to the one pipeline that asked for it.
_DESTINATION: ContextVar[dict[str, Pass]] = ContextVar("passes", default=_REGISTERED)


def register_pass(
    stage: Stage, options: type[PassOptions] = PassOptions, required: bool = False
) -> Callable[[Callable[[Any], None]], Callable[[Any], None]]:
    """Register a pass under its function's name. The docstring should state the rewrite."""

    def register(run: Callable[[Any], None]) -> Callable[[Any], None]:
        _DESTINATION.get()[run.__name__] = Pass(run, stage, options, required)
        return run

    return register


def available_passes(plugins: Iterable[Path] = ()) -> dict[str, Pass]:
    _import_built_in_passes()
    passes = dict(_REGISTERED)
    for path in plugins:
        token = _DESTINATION.set(passes)
        try:
            runpy.run_path(str(path))
        except Exception as error:  # the user's code
            raise ConfigError(f"the plugin {path} failed to load: {error!r}") from error
        finally:
            _DESTINATION.reset(token)
    return passes


@functools.cache
def _import_built_in_passes() -> None:
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        importlib.import_module(module.name)
