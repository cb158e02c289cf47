"""Comparing a cached graph with a traced one."""

import dataclasses
import re
from contextlib import contextmanager
from unittest import mock

from autodeploy.export import cache
from autodeploy.graph.listing import line
from autodeploy.graph.nodes import origin, recipe, tensors


def described(module, report):
    """All that a build gives, but its timings and the names of its symbolic sizes."""
    nodes = []
    for node in module.graph.nodes:
        shapes = re.sub(r"s\d+", "s", str([x.shape for x in tensors(node.meta.get("val"))]))
        weight = repr(recipe(node)), getattr(getattr(recipe(node), "program", None), "code", None)
        nodes.append((line(node), origin(node), shapes, weight, node.meta.get("scratch")))
    passes = {name: dataclasses.replace(entry, seconds=0) for name, entry in report.items()}
    return nodes, passes, module.code, module.meta


@contextmanager
def from_the_cache():
    """Meanwhile graphs are read, and none is traced."""
    with (
        mock.patch.object(cache, "deserialize", wraps=cache.deserialize) as read,
        mock.patch.object(cache, "serialize", side_effect=AssertionError("it was traced again")),
    ):
        yield
    assert read.called
