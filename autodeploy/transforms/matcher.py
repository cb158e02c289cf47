"""Applying a rule to every site of its pattern."""

import inspect
from collections.abc import Callable

from torch import Tensor
from torch.fx import Node

from autodeploy.graph.editor import Editor
from autodeploy.graph.listing import type_of
from autodeploy.graph.nodes import alike, arguments, op_name, origin, value
from autodeploy.transforms.misses import closest_miss
from autodeploy.transforms.patterns import Match, Pattern
from autodeploy.transforms.report import Declined, PassReport

# Called with an editor and, by name, the captures that it lists; `root` is the matched node.
# It returns the root's replacement (one for each result, if there are several) or raises Decline.
Rule = Callable[..., Node | tuple[Node, ...]]


class Decline(Exception):
    """Raised by a rule to leave a site alone. The message is the reason that users see."""


def apply_rule(edit: Editor, pattern: Pattern, rule: Rule, report: PassReport) -> None:
    """Visit sites from the output backwards, so that a larger match wins over one inside it.

    Graphs are functional, so no mutation can lie between a match's nodes.
    """
    wanted = set(inspect.signature(rule).parameters)
    roots, matches = pattern.roots(), report.matches
    near_misses: list[tuple[Match, Declined]] = []
    for root in reversed([node for node in edit.graph.nodes if node.target in roots]):
        first_miss = None
        for match in () if root._erased else pattern.match(root, Match({"root": root}, (), ())):
            try:
                _check_users(root, match)
                captures = {name: x for name, x in match.captures.items() if name in wanted}
                _replace(edit, root, rule(edit.at(root), **captures))
            except Decline as decline:
                first_miss = first_miss or (match, Declined(str(decline), *origin(root)))
            else:
                report.matches += 1
                break
        else:
            near_misses += [first_miss] if first_miss else []

    if report.explains_misses and report.matches == matches and not near_misses:
        report.notes.append(closest_miss(edit.graph, pattern))

    # A site can be tried from several roots. Report it once, and only if none of them worked.
    reported: set[Node] = set()
    for match, declined in reversed(near_misses):
        if not any(node._erased or node in reported for node in match.inner):
            report.declined.append(declined)
            reported.update(match.inner)


def _check_users(root: Node, match: Match) -> None:
    matched = {*match.inner, *match.shared}
    for node in match.inner:
        if node is not root and (outside := [user for user in node.users if user not in matched]):
            user = f"`{op_name(outside[0])}` in {origin(outside[0]).module}"
            raise Decline(f"the result of `{op_name(node)}` is also used by {user}")


def _replace(edit: Editor, root: Node, replacement: Node | tuple[Node, ...]) -> None:
    if isinstance(replacement, Node):
        pairs = [(root, replacement)]
    elif isinstance(replacement, tuple | list):  # the root's users are operator.getitem(a, b)
        pairs = [(item, replacement[arguments(item)["b"]]) for item in root.users]
    else:
        raise TypeError(f"a rule returns a node or raises Decline, but it gave {replacement!r}")
    for old, new in pairs:
        if isinstance(value(old), Tensor) and not alike(old, new):
            raise TypeError(f"the rule replaces {type_of(old)} with {type_of(new)}")
        edit.replace(old, new)
