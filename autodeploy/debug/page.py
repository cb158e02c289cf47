"""The HTML page. Its template escapes everything that it is given."""

from itertools import pairwise
from typing import Any, NamedTuple

import jinja2

from autodeploy.debug.drawing import Drawing, draw
from autodeploy.debug.text import size
from autodeploy.debug.views import Box, Views


class Change(NamedTuple):
    """One view, before and after one pass."""

    title: str
    before: Drawing
    after: Drawing
    removed: set[str]
    added: set[str]


def render_page(explanation: Any, profile: Any = None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "page_files"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["size"] = size
    views: Views = explanation.views
    names = list(views.after)
    changes = {b: _changes(views, a, b) for a, b in pairwise(names)}
    overall = _changes(views, names[0], names[-1])
    template = environment.get_template("page.html")
    return template.render(**dict(explanation), changes=changes, overall=overall, profile=profile)


def _changes(views: Views, earlier: str, later: str) -> list[Change]:
    changes = []
    for title, before in views.after[earlier].items():
        after = views.after[later][title]
        removed, added = _only_in(before, after), _only_in(after, before)
        if removed or added:
            changes.append(Change(title, draw(before), draw(after), removed, added))
    return changes


def _only_in(boxes: list[Box], others: list[Box]) -> set[str]:
    known = {(box.name, box.label, box.detail) for box in others}
    return {
        box.name
        for box in boxes
        if box.kind != "input" and (box.name, box.label, box.detail) not in known
    }
