"""What each pass did, and why it left the rest alone."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Declined(NamedTuple):
    """A site that a pass recognised and did not rewrite."""

    reason: str
    module: str
    source: str  # file:line


@dataclass
class PassReport:
    enabled: bool = True
    matches: int = 0
    seconds: float = 0.0
    declined: list[Declined] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # such as the kernels chosen


class Report(dict[str, PassReport]):
    """Each pass's report by name, in the order that they ran. It prints as a table."""

    def __str__(self) -> str:
        width = max(map(len, ["pass", *self]))
        lines = [f"{'pass':<{width}}  matches  declined  seconds"]
        for name, entry in self.items():
            figures = f"{entry.matches:>7}  {len(entry.declined):>8}  {entry.seconds:>7.3f}"
            lines.append(f"{name:<{width}}  {figures if entry.enabled else '    off'}")
            sites = Counter(f"{site.module}: {site.reason}" for site in entry.declined)
            folded = Counter(re.sub(r"\.\d+\b", ".*", site) for site in sites.elements())
            lines += [f"    {note}" for note in entry.notes]
            lines += [f"    declined {count} at {site}" for site, count in folded.items()]
        return "\n".join(lines)
