"""Writing the graph to files as passes change it."""

import difflib
import itertools
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from torch.fx import GraphModule

from autodeploy.errors import ConfigError
from autodeploy.graph.listing import listing

logger = logging.getLogger("autodeploy")


class Dump:
    """An observer of one build. It makes a new folder, so it can touch nobody's files."""

    def __init__(self, parent: Path) -> None:
        try:
            self._folder = _new_folder(parent.expanduser())
        except OSError as error:
            raise ConfigError(f"dump_dir {parent} cannot be written: {error.strerror}") from error
        logger.info("dumping graphs to %s", self._folder)
        self._numbers = itertools.count()
        self._last_file, self._last_lines = "", list[str]()

    def __call__(self, name: str, module: GraphModule) -> None:
        stem, lines = f"{next(self._numbers):02}-{name}", listing(module)
        self._write(file := f"{stem}.txt", lines)
        if self._last_file:
            diff = difflib.unified_diff(self._last_lines, lines, self._last_file, file, lineterm="")
            self._write(f"{stem}.diff", diff)
        self._last_file, self._last_lines = file, lines

    def _write(self, name: str, lines: Iterable[str]) -> None:
        with open(self._folder / name, "x", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(1)
    while True:
        with suppress(FileExistsError):
            (folder := parent / f"build-{next(numbers):03}").mkdir()
            return folder
