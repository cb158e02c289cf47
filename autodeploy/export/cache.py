"""Canonical graphs on disk, so that a model is traced only once.

An entry is a zip file, whose checksums show any damage. It is named by its key, as are its parts.
"""

import logging
import os
import re
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path

from torch import nn
from torch.fx import GraphModule

from autodeploy.export.canonical import canonical_graph
from autodeploy.export.fingerprint import fingerprint
from autodeploy.export.serialization import deserialize, serialize

logger = logging.getLogger("autodeploy")

MAX_BYTES = 1 << 30
ENTRY = re.compile(r"[0-9a-f]{64}\.graph(\.\w+)?")  # finished, or as a killed writer left it


def cache_folder(setting: bool | Path) -> Path | None:
    if isinstance(setting, Path):
        return Path(os.path.expanduser(setting))
    named = os.environ.get("XDG_CACHE_HOME", "")
    home = Path(named if os.path.isabs(named) else os.path.expanduser("~/.cache"))
    return home / "autodeploy" / "graphs" if setting and home.is_absolute() else None


def cached_graph(model: nn.Module, max_seq_len: int, folder: Path) -> GraphModule:
    """`canonical_graph`. Whatever goes wrong with the cache costs only the time to trace."""
    try:
        entry = folder / f"{fingerprint(model, max_seq_len, canonical_graph)}.graph"
    except Exception as error:  # the walk may meet any object
        logger.info("the graph is not cached: %s", error)
        entry = None
    if entry is not None:
        try:
            return _read(entry, max_seq_len)
        except Exception as error:  # damage shows in many ways
            logger.debug("no usable graph in the cache: %r", error)
    module = canonical_graph(model, max_seq_len)
    if entry is not None:
        try:
            _write(entry, serialize(module))
        except (OSError, LookupError, TypeError) as error:
            logger.info("the graph is not cached: %r", error)
    return module


def _read(entry: Path, max_seq_len: int) -> GraphModule:
    with zipfile.ZipFile(entry) as archive:
        parts = [archive.read(f"{entry.stem}/{index}") for index in range(len(archive.filelist))]
    with suppress(OSError):
        os.utime(entry)
    return deserialize(parts, max_seq_len)


def _write(entry: Path, parts: list[bytes]) -> None:
    entry.parent.mkdir(0o700, parents=True, exist_ok=True)
    unfinished = entry.with_name(f"{entry.name}.{uuid.uuid4().hex}")
    try:
        with zipfile.ZipFile(unfinished, "x") as archive:
            for index, part in enumerate(parts):
                archive.writestr(f"{entry.stem}/{index}", part)
        unfinished.replace(entry)
    finally:
        unfinished.unlink(missing_ok=True)
        _evict(entry.parent)


def _evict(folder: Path) -> None:
    """Keep the entries that were used last. The folder may hold other files too."""
    entries = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # another process was quicker
            entries += [(path.stat(), path)] if ENTRY.fullmatch(path.name) else []
    room = MAX_BYTES
    for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if stat.st_size <= room:
            room -= stat.st_size
        else:
            path.unlink(missing_ok=True)
