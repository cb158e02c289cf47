"""Why a pattern fits nowhere: the site that comes closest, and the first thing wrong there."""

from typing import Any, NamedTuple

from torch._ops import OpOverload
from torch.fx import Graph, Node

from autodeploy.graph.nodes import arguments, calls, op_name, origin
from autodeploy.transforms.patterns import COMMUTATIVE, Call, Match, OneOf, Pattern


class Miss(NamedTuple):
    fitting: int  # how much of the pattern fits
    problem: str


def closest_miss(graph: Graph, pattern: Pattern) -> str:
    roots = pattern.roots()
    misses = [(_miss(pattern, n, "it"), n) for n in graph.nodes if n.target in roots]
    if not roots:
        return "no match: a pattern must be a `Call`, or `OneOf` several"
    if not misses:
        meant = {getattr(root, "overloadpacket", root).__name__ for root in roots}
        if namesakes := {node.target for node in graph.nodes if op_name(node) in meant}:
            found = " and ".join(sorted(map(_name, namesakes)))
            return f"no match: the graph calls {found}; a pattern must name exactly that"
        names = sorted(map(_name, roots))
        bound = any("implementation" in node.meta for node in graph.nodes)
        advice = "; kernels have replaced the custom ops by now, so run it earlier" * bound
        return f"no match: the graph has no call of {' or '.join(names)}{advice}"
    miss, node = max(misses, key=lambda pair: pair[0].fitting if pair[0] else 0)
    return f"no match; closest at {origin(node)}: {miss and miss.problem}"


def _miss(expected: Any, found: Any, place: str) -> Miss | None:
    if (
        isinstance(expected, list)
        and isinstance(found, list | tuple)
        and len(found) == len(expected)
    ):
        return _first(
            [_miss(*pair, f"an item of {place}") for pair in zip(expected, found, strict=True)]
        )
    if not isinstance(expected, Pattern):
        wanted = f"a list of {len(expected)}" if isinstance(expected, list) else repr(expected)
        return None if expected == found else Miss(0, f"{place} is {_shown(found)}, not {wanted}")
    if any(expected.match(found, Match({}, (), ()))):
        return None
    if isinstance(expected, OneOf):
        return _closest([_miss(option, found, place) for option in expected.alternatives])
    if not isinstance(expected, Call):
        return Miss(0, f"{place} is {_shown(found)}, which its capture does not accept")
    if not calls(found, expected.target):
        return Miss(0, f"{place} is {_shown(found)}, not {_name(expected.target)}")
    orders = [args := arguments(found)]
    if expected.target in COMMUTATIVE:
        orders.append(args | {"self": args["other"], "other": args["self"]})
    name = _name(expected.target)
    misses = [
        _first(
            [
                _miss(want, order[key], f"`{key}` of {name}")
                for key, want in expected.expected.items()
            ]
        )
        for order in orders
    ]
    return _closest(misses) or Miss(2, f"a name captures two different things under {name}")


def _first(parts: list[Miss | None]) -> Miss | None:
    fitting = 1 + sum(part.fitting if part else 1 for part in parts)
    return next((Miss(fitting, part.problem) for part in parts if part), None)


def _closest(misses: list[Miss | None]) -> Miss | None:
    return max(filter(None, misses), key=lambda miss: miss.fitting, default=None)


def _name(target: Any) -> str:
    return f"`{target if isinstance(target, OpOverload) else target.__name__}`"


def _shown(found: Any) -> str:
    if not isinstance(found, Node):
        return repr(found)
    return _name(found.target) if found.op == "call_function" else f"`{found.name}`"
