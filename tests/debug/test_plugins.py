"""The tools on plugins as people write them."""

import sys

import pytest

from autodeploy import AutoDeployError, explain, verify
from autodeploy.config import Layers
from autodeploy.transforms import Pipeline

HEADER = """\
import torch
from autodeploy.custom_ops.registry import Implementation, custom_op
from autodeploy.transforms import Stage, register_pass
from autodeploy.transforms.patterns import Call, Capture

@register_pass(Stage.PATTERN_MATCHER)
def mine(job):
"""
WITH_A_KERNEL = """\
    silu = Call(torch.ops.aten.silu.default, Capture("x"))
    job.rewrite(silu, lambda edit, x: edit.call(swish, x))

import borrowed_kernels

@custom_op(Implementation("mine", "borrowed_kernels"), fake=lambda args: args["x"])
def swish(x):
    return x * {}
"""
BY_HAND = """\
    node = job.calls_of(torch.ops.aten.silu.default)[0]
    with job.module.graph.inserting_before(node):
        node.replace_all_uses_with(job.module.graph.call_method("relu", node.args))
"""


@pytest.fixture
def plugin(tmp_path):
    def plugin(body):
        (tmp_path / "mine.py").write_text(HEADER + body)
        place = {"mine": {"before": "match_swiglu_pattern"}}
        return {"device": "cpu", "plugins": [tmp_path / "mine.py"], "transforms": place}

    return plugin


def test_a_kernel_of_another_name_is_checked_against_the_latest_reference(saved, plugin, tmp_path):
    code = "def fast(x):\n    return x / (1 + (-x).exp())\nswish = fast"
    (tmp_path / "borrowed_kernels.py").write_text(code)
    explain(saved(), plugin(WITH_A_KERNEL.format("2")))
    mended = plugin(WITH_A_KERNEL.format("x.sigmoid()"))
    result = verify(saved(), mended, kv_cache_config={"dtype": "fp8"})
    del sys.modules["borrowed_kernels"]
    assert result.passed and "fast: mine" in str(result), result


def test_a_node_added_without_the_editor_is_named(saved, plugin):
    with pytest.raises(AutoDeployError, match=r"pass mine failed.*node relu .*`job\.edit`"):
        explain(saved(), plugin(BY_HAND))


@pytest.mark.parametrize("side", ["before", "after"])
def test_passes_with_one_anchor_keep_their_order(side):
    moved = {name: {side: "fold_norm"} for name in ("fuse_swiglu", "fuse_gemms", "fold_rope")}
    order = Pipeline(Layers({"transforms": moved})).order
    assert order[order.index("fuse_swiglu") :][:3] == list(moved)
