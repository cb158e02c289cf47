"""Lists of modules, as quantization configs and our own settings write them."""

import fnmatch
import re
from collections.abc import Iterable


class ModuleNames:
    """An entry is a run of whole components of a path, a glob, or `re:` and a regex.

    A list may name every expert of every layer, so a search does not go through it.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._plain: set[str] = set()
        self._patterns: list[tuple[str, re.Pattern[str], str]] = []  # with a part that must occur
        for entry in entries:
            if entry.startswith("re:"):
                self._patterns.append((entry, re.compile(entry[3:]), ""))
            elif "*" in entry:
                glob = fnmatch.translate(entry).removesuffix(r"\Z").removesuffix(r"\z")
                longest = max(re.split(r"[*?]|\[.*?\]", entry), key=len)
                self._patterns.append((entry, re.compile(rf"(.*\.)?{glob}(\.|$)"), longest))
            else:
                self._plain.add(entry)

    def find(self, module: str) -> str | None:
        """The entry that names `module`: the longest plain one, or else the first pattern."""
        parts = module.split(".") if self._plain else []
        runs = (".".join(parts[a:b]) for b in range(len(parts) + 1) for a in range(b))
        matches = (e for e, regex, part in self._patterns if part in module and regex.match(module))
        return max(self._plain.intersection(runs), key=len, default=None) or next(matches, None)

    def __contains__(self, module: str) -> bool:
        return self.find(module) is not None
