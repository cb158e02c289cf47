"""How a function becomes a pass that YAML can name."""

import enum
import functools
import importlib
import importlib.metadata
import inspect
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt

from autodeploy.config import Section
from autodeploy.errors import ConfigError

ENTRY_POINTS = "autodeploy.plugins"


class Stage(enum.IntEnum):
    PATTERN_MATCHER = enum.auto()
    SHARDING = enum.auto()
    CACHE_INIT = enum.auto()
    FUSION = enum.auto()
    WEIGHT_LOAD = enum.auto()
    COMPILE = enum.auto()


class PassOptions(Section):
    """What every pass accepts. A pass with options of its own subclasses this."""

    enabled: bool = Field(True, description="False skips the pass")
    expect_matches: NonNegativeInt | None = Field(
        None, description="Any other number of matches fails the build"
    )
    before: str | None = Field(None, description="Run just before this pass of the same stage")
    after: str | None = Field(None, description="Run just after this pass of the same stage")
    explain_misses: bool | None = Field(
        None,
        description="Say why a pattern fits nowhere. If null, only for the passes of `plugins`",
    )


@dataclass(frozen=True)
class Pass:
    run: Callable[[Any], None]  # takes a Job
    stage: Stage
    options: type[PassOptions]
    required: bool  # the engine cannot serve a graph without it
    plugin: Path | None = None  # the entry of `plugins` that it came from

    @property
    def name(self) -> str:
        return self.run.__name__

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.run) or ""

    @property
    def file(self) -> str:
        return inspect.getfile(inspect.unwrap(self.run))


_REGISTERED: dict[str, Pass] = {}

# While a plugin's file runs, its passes go to the one pipeline that asked for it.
_DESTINATION: ContextVar[dict[str, Pass]] = ContextVar("passes", default=_REGISTERED)


def register_pass(
    stage: Stage, options: type[PassOptions] = PassOptions, required: bool = False
) -> Callable[[Callable[[Any], None]], Callable[[Any], None]]:
    """Register a pass under its function's name. The docstring should state the rewrite."""
    if not isinstance(stage, Stage):
        raise TypeError("register_pass takes a stage, as in @register_pass(Stage.FUSION)")
    if not issubclass(options, PassOptions):
        raise TypeError(f"a pass's options must subclass PassOptions, and {options} does not")

    def register(run: Callable[[Any], None]) -> Callable[[Any], None]:
        _DESTINATION.get()[run.__name__] = Pass(run, stage, options, required)
        return run

    return register


def available_passes(plugins: Iterable[Path] = ()) -> dict[str, Pass]:
    """The built-in passes, those of installed packages, and those of these files."""
    _import_installed_passes()
    passes = dict(_REGISTERED)
    for path in plugins:
        passes |= {name: replace(entry, plugin=path) for name, entry in _run_plugin(path).items()}
    return passes


def _run_plugin(path: Path) -> dict[str, Pass]:
    passes: dict[str, Pass] = {}
    token, folder = _DESTINATION.set(passes), str(path.absolute().parent)
    sys.path.append(folder)  # so that it can import the files beside it, such as its kernels
    try:
        runpy.run_path(str(path), run_name="autodeploy_plugin")
    except Exception as error:  # the user's code
        own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f" at line {own[-1].lineno}" if own else ""
        raise ConfigError(f"the plugin {path} failed to load{line}: {error!r}") from error
    finally:
        sys.path.remove(folder)
        _DESTINATION.reset(token)
    return passes


@functools.cache
def _import_installed_passes() -> None:
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        importlib.import_module(module.name)
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:  # another package's code
            raise ConfigError(f"the plugin {entry.value} failed to load: {error!r}") from error
