"""Patterns over FX nodes. They are written like the mathematics that they match:

    x = Capture("x")
    x * Call(aten.rsqrt.default, Call(aten.mean.dim, x**2, [-1], True) + Scalar("eps"))

Anything else in a pattern's place is a literal, and lists match item by item.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from autodeploy.graph.nodes import REQUIRED, arguments, calls, defaults, recipe

aten = torch.ops.aten

COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)


class Match(NamedTuple):
    captures: dict[str, Any]
    inner: tuple[Node, ...]  # matched calls that nothing outside the match may use
    shared: tuple[Node, ...]  # matched calls that others may

    def bind(self, name: str | None, found: Any) -> Iterator["Match"]:
        if name is None:
            yield self
        elif self.captures.get(name, found) == found:
            yield self._replace(captures=self.captures | {name: found})


class Pattern(ABC):
    @abstractmethod
    def match(self, found: Any, so_far: Match) -> Iterator[Match]:
        """Yield each way in which `found` fits, given what is captured so far."""

    def roots(self) -> set[Any]:
        """The ops at which a match can end, so that only their nodes are tried."""
        return set()

    def __add__(self, other: object) -> "Call":
        return Call(aten.add.Tensor, self, other)

    def __sub__(self, other: object) -> "Call":
        return Call(aten.sub.Tensor, self, other)

    def __mul__(self, other: object) -> "Call":
        return Call(aten.mul.Tensor, self, other)

    def __pow__(self, exponent: object) -> "Call":
        return Call(aten.pow.Tensor_Scalar, self, exponent)

    def __neg__(self) -> "Call":
        return Call(aten.neg.default, self)


class Capture(Pattern):
    """Any node, or what `accepts` allows. A name used twice must be the same thing twice."""

    def __init__(
        self, name: str | None, accepts: Callable[[Any], bool] = lambda x: isinstance(x, Node)
    ) -> None:
        self.name, self.accepts = name, accepts

    def match(self, found: Any, so_far: Match) -> Iterator[Match]:
        if self.accepts(found):
            yield from so_far.bind(self.name, found)


class Anything(Capture):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(name, lambda found: True)


class Scalar(Capture):
    def __init__(self, name: str) -> None:
        super().__init__(name, lambda found: isinstance(found, int | float))


class Weight(Capture):
    def __init__(self, name: str) -> None:
        super().__init__(name, lambda found: recipe(found) is not None)


class Call(Pattern):
    """A call of `target`. Arguments left out must be their defaults, unless `...` comes last.

    `name` captures the node. A `shared` node may have users outside the match.
    """

    def __init__(
        self, target: Any, *args: Any, name: str | None = None, shared: bool = False, **kwargs: Any
    ) -> None:
        self.target, self.name, self.shared = target, name, shared
        open_ended = bool(args) and args[-1] is ...
        given = dict(zip(defaults(target), args[: len(args) - open_ended], strict=False)) | kwargs
        usual = {} if open_ended else defaults(target)
        self.expected = {key: arg for key, arg in usual.items() if arg is not REQUIRED} | given

    def roots(self) -> set[Any]:
        return {self.target}

    def match(self, found: Any, so_far: Match) -> Iterator[Match]:
        if not calls(found, self.target):
            return
        if self.shared:
            so_far = so_far._replace(shared=(*so_far.shared, found))
        else:
            so_far = so_far._replace(inner=(*so_far.inner, found))
        orders = [args := arguments(found)]
        if self.target in COMMUTATIVE:
            orders.append(args | {"self": args["other"], "other": args["self"]})
        for named in so_far.bind(self.name, found):
            for order in orders:
                actual = [order[key] for key in self.expected]
                yield from _match_all(list(self.expected.values()), actual, named)


class OneOf(Pattern):
    """The alternatives are tried in order."""

    def __init__(self, *alternatives: Pattern) -> None:
        self.alternatives = alternatives

    def roots(self) -> set[Any]:
        return set().union(*(alternative.roots() for alternative in self.alternatives))

    def match(self, found: Any, so_far: Match) -> Iterator[Match]:
        for alternative in self.alternatives:
            yield from alternative.match(found, so_far)


def maybe_cast(pattern: Pattern, dtype: object = Anything()) -> Pattern:
    """`pattern`, or a cast of it. The cast may have other users: it simply stays for them."""
    return OneOf(Call(aten.to.dtype, pattern, dtype, shared=True), pattern)


def maybe_reshaped(pattern: Pattern) -> Pattern:
    return OneOf(Call(aten.reshape.default, pattern, ...), pattern)


def columns(pattern: Pattern, start: object, end: object, step: int = 1) -> Call:
    """`pattern[..., start:end:step]`."""
    return Call(aten.slice.Tensor, pattern, -1, start, end, step)


def _match_all(expected: Sequence[Any], found: Sequence[Any], so_far: Match) -> Iterator[Match]:
    if not expected:
        yield so_far
        return
    for matched in _match_one(expected[0], found[0], so_far):
        yield from _match_all(expected[1:], found[1:], matched)


def _match_one(expected: Any, found: Any, so_far: Match) -> Iterator[Match]:
    if isinstance(expected, Pattern):
        yield from expected.match(found, so_far)
    elif isinstance(expected, list):
        if isinstance(found, list | tuple) and len(found) == len(expected):
            yield from _match_all(expected, found, so_far)
    elif expected == found or (
        isinstance(expected, float)
        and isinstance(found, float)
        and math.isclose(expected, found, rel_tol=1e-7)  # models spell constants differently
    ):
        yield so_far
