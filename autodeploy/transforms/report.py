"""What each pass did, and why it left the rest alone."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

INDEX = re.compile(r"(?<=[^\W\d])\.(\d+)\b")  # in a module's path; the first is the layer's


class Declined(NamedTuple):
    """A site that a pass recognised and did not rewrite."""

    reason: str
    module: str
    source: str  # file:line


@dataclass(frozen=True)
class DeclinedSites:
    """Sites that differ only in their layer."""

    count: int
    reason: str
    module: str  # with * for each index
    layers: str  # such as "0-2, 5"
    source: str

    def __str__(self) -> str:
        layers = f"layers {self.layers}, " if self.layers else ""
        return (
            f"declined {self.count} at {self.module}: {self.reason}\n        {layers}{self.source}"
        )


def any_layer(text: str) -> str:
    return INDEX.sub(".*", text)


def as_ranges(numbers: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


@dataclass
class PassReport:
    enabled: bool = True
    matches: int = 0
    seconds: float = 0.0
    declined: list[Declined] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # such as the kernels chosen
    changed: bool = False  # whether the graph differs afterwards
    explains_misses: bool = False  # whether a pattern that fits nowhere gets a note

    def folded(self) -> list[DeclinedSites]:
        alike = defaultdict(list)
        for reason, module, source in self.declined:
            alike[any_layer(reason), any_layer(module), source].append(INDEX.search(module))
        return [
            DeclinedSites(len(found), reason, module, as_ranges(int(i[1]) for i in found if i), at)
            for (reason, module, at), found in alike.items()
        ]


class Report(dict[str, PassReport]):
    """Each pass's report by name, in the order that they ran. It prints as a table."""

    def __str__(self) -> str:
        width = max(map(len, ["pass", *self]))
        lines = [f"{'pass':<{width}}  matches  declined  seconds"]
        for name, entry in self.items():
            figures = f"{entry.matches:>7}  {len(entry.declined):>8}  {entry.seconds:>7.3f}"
            lines.append(f"{name:<{width}}  {figures if entry.enabled else '    off'}")
            lines += [f"    {note}" for note in entry.notes]
            lines += [f"    {sites}" for sites in entry.folded()]
        return "\n".join(lines)
