"""Laying out boxes in rows, with the edges running down between them."""

import math
import statistics
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from autodeploy.debug.views import Box

# In pixels. The page sets its monospace fonts to sizes that fit these.
LABEL_LETTER, DETAIL_LETTER, PADDING = 7.4, 6.2, 20
ONE_LINE, TWO_LINES, ROW_GAP, GAP, MARGIN = 20, 38, 16, 16, 14

Key = str | tuple[str, int]  # a box's name, or an edge's source and a row that the edge crosses


class Placed(NamedTuple):
    box: Box
    x: int  # of its centre
    y: int  # of its top
    width: int
    height: int


class Drawing(NamedTuple):
    width: int
    height: int
    boxes: list[Placed]
    edges: list[str]  # SVG paths


def draw(boxes: list[Box]) -> Drawing:
    """An edge that skips a row gets a waypoint in it, so that it passes between the boxes."""
    rank = _ranks(boxes)
    sizes: dict[Key, tuple[int, int]] = {box.name: _size(box) for box in boxes}
    links: dict[tuple[Key, Key], None] = {}
    for box in boxes:
        for source in box.inputs:
            waypoints = {(source, row): row for row in range(rank[source] + 1, rank[box.name])}
            rank.update(waypoints.items())
            links |= dict.fromkeys(pairwise([source, *waypoints, box.name]))
    rows = [[key for key in rank if rank[key] == row] for row in range(len(set(rank.values())))]
    widths = {key: sizes[key][0] if key in sizes else 0 for key in rank}
    x = _columns(rows, list(links), widths)
    for box in boxes * 2:  # a straightened edge makes room for its neighbour
        _straighten([(rows[rank[key]], key) for key in rank if key[:1] == (box.name,)], x, widths)

    left = min((x[key] - widths[key] / 2 for key in x), default=0) - MARGIN
    x = {key: round(centre - left) for key, centre in x.items()}
    top, bottom, y = {}, {}, MARGIN
    for row in rows:
        height = max(sizes[key][1] for key in row if key in sizes)
        for key in row:
            own = sizes[key][1] if key in sizes else height
            top[key], bottom[key] = y + (height - own) // 2, y + (height + own) // 2
        y += height + ROW_GAP
    edges = []
    for upper, lower in links:
        middle = (bottom[upper] + top[lower]) // 2
        curve = f"C{x[upper]} {middle} {x[lower]} {middle} {x[lower]} {top[lower]}"
        through = "" if lower in sizes else f"V{bottom[lower]}"
        edges.append(f"M{x[upper]} {bottom[upper]}{curve}{through}")
    placed = [Placed(box, round(x[box.name]), top[box.name], *sizes[box.name]) for box in boxes]
    width = max((x[key] + widths[key] / 2 for key in x), default=0) + MARGIN
    return Drawing(round(width), y, placed, edges)


def _size(box: Box) -> tuple[int, int]:
    text = max(len(box.label) * LABEL_LETTER, len(box.detail) * DETAIL_LETTER)
    return round(text) + PADDING, TWO_LINES if box.detail else ONE_LINE


def _ranks(boxes: list[Box]) -> dict[Key, int]:
    """Each box is as low as its users allow."""
    rank: dict[Key, int] = {}
    users = defaultdict(list)
    for box in boxes:
        rank[box.name] = max((rank[source] + 1 for source in box.inputs), default=0)
        for source in box.inputs:
            users[source].append(box.name)
    for box in reversed(boxes):
        rank[box.name] = min((rank[user] - 1 for user in users[box.name]), default=rank[box.name])
    return rank


def _columns(
    rows: list[list[Key]], links: list[tuple[Key, Key]], widths: dict[Key, int]
) -> dict[Key, float]:
    """Sweep down and up, moving each box towards its neighbours as far as its row has room."""
    above, below = defaultdict(list), defaultdict(list)
    for upper, lower in links:
        above[lower].append(upper)
        below[upper].append(lower)
    x = dict.fromkeys(widths, 0.0)
    both = {key: above[key] + below[key] for key in x}
    for neighbours, order in [(above, rows), (below, rows[::-1])] * 4 + [(both, rows)] * 12:
        for row in order:
            x |= {key: statistics.fmean(x[n] for n in neighbours[key] or [key]) for key in row}
            row.sort(key=x.__getitem__)
            pushed_right, pushed_left = ({key: x[key] for key in row} for _ in range(2))
            for a, b in pairwise(row):
                room = (widths[a] + widths[b]) / 2 + GAP
                pushed_right[b] = max(pushed_right[b], pushed_right[a] + room)
            for a, b in pairwise(reversed(row)):
                room = (widths[a] + widths[b]) / 2 + GAP
                pushed_left[b] = min(pushed_left[b], pushed_left[a] - room)
            x |= {key: (pushed_right[key] + pushed_left[key]) / 2 for key in row}
    return x


def _straighten(
    edge: list[tuple[list[Key], Key]], x: dict[Key, float], widths: dict[Key, int]
) -> None:
    """Give an edge's waypoints one column, for as many rows at a time as leave it free."""
    run: list[Key] = []
    low, high = -math.inf, math.inf
    for row, key in edge:
        at = row.index(key)
        left = max((x[k] + widths[k] / 2 + GAP for k in row[:at]), default=-math.inf)
        right = min((x[k] - widths[k] / 2 - GAP for k in row[at + 1 :]), default=math.inf)
        if max(low, left) > min(high, right):
            run, low, high = [], -math.inf, math.inf
        run, low, high = [*run, key], max(low, left), min(high, right)
        x |= dict.fromkeys(run, min(max(x[run[0]], low), high))
