import sys
from pathlib import Path

import pytest
import torch

from autodeploy import AutoDeployError, ConfigError, build_graph
from autodeploy.config import Layers
from autodeploy.custom_ops.registry import Support, Target
from autodeploy.transforms import Pipeline, registry
from autodeploy.transforms.registry import available_passes
from tests.models import assert_serves, exported, tiny_model

ROOT = Path(__file__).parents[2]


def test_default_yaml_lists_every_pass_in_running_order():
    passes = available_passes()
    assert list(Layers().merged["transforms"]) == Pipeline(Layers()).order
    assert set(Layers().merged["transforms"]) == set(passes)
    assert all(entry.doc for entry in passes.values())


def test_before_and_after_move_a_pass():
    moves = {"fuse_swiglu": {"after": "fuse_gemms"}, "fuse_gemms": {"before": "fold_rope"}}
    with exported().deploy(transforms=moves) as llm:
        order = list(llm.report)
        assert_serves(llm, exported().model)
    assert order[order.index("fuse_gemms") :][:3] == ["fuse_gemms", "fuse_swiglu", "fold_rope"]


def test_expect_matches_fails_the_build():
    with pytest.raises(ConfigError, match=r"fuse_gemms\.expect_matches: expected 3, found 2"):
        exported().deploy(transforms={"fuse_gemms": {"expect_matches": 3}})


def test_a_plugin_adds_a_pass_to_its_own_pipeline_only(tmp_path):
    (tmp_path / "mine.yaml").write_text("plugins: [mine.py]\ntransforms: {broken: {}}")
    (tmp_path / "mine.py").write_text(
        "from autodeploy.transforms import Stage, register_pass\n"
        "@register_pass(Stage.FUSION)\n"
        "def broken(job):\n"
        "    with job.module.graph.inserting_before(output := job.module.graph.output_node()):\n"
        "        output.args = (job.module.graph.call_function(abs, output.args),)\n"
    )
    with pytest.raises(AutoDeployError, match=r"the pass broken failed.*has no shape"):
        build_graph(tiny_model(), tmp_path / "mine.yaml")
    assert "broken" not in available_passes()


def test_the_final_graph_of_a_large_model_builds_for_an_absent_gpu_without_weights():
    pytest.importorskip("triton")
    graph, report = build_graph(ROOT / "benchmarks/models/llama-8b", capability=(9, 0))
    assert all(weight.is_meta for weight in graph.buffers())
    assert sum(weight.nbytes for weight in graph.buffers()) > 16e9
    assert report["fuse_add_rms_norm"].matches == 64
    kernels = [node for node in graph.graph.nodes if "implementation" in node.meta]
    assert {node.meta["implementation"].name for node in kernels} == {"triton"}
    assert [node.kwargs.get("pdl", False) for node in kernels] == [False] + [True] * (5 * 32)


@pytest.mark.parametrize(("capability", "chained"), [((9, 0), 6), ((8, 0), 0)])
def test_dependent_launch_stops_at_foreign_kernels_and_old_gpus(capability, chained):
    pytest.importorskip("triton")
    _, report = build_graph(tiny_model("gpt2", head_dim=...), capability=capability)
    assert report["enable_dependent_launch"].matches == chained  # a LayerNorm starts each run


@pytest.mark.parametrize("capability", [(9, 0), (12, 0)])
def test_capabilities_are_a_set_and_not_a_minimum(capability):
    support, arguments = Support("cuda", [(10, 0), (10, 3), (11, 0)]), {"x": torch.empty(0)}
    assert "10.0, 10.3, 11.0" in support.objection(
        Target(torch.device("cuda"), capability), arguments
    )
    assert support.objection(Target(torch.device("cuda"), (10, 3)), arguments) is None


@pytest.mark.parametrize(
    ("backend", "settings", "head_dim", "cause"),
    [
        ("triton", {"capability": (7, 5)}, 16, r"capability 8\.0, .*, not 7\.5\. These can: torch"),
        ("triton", {"capability": (9, 0)}, 512, "up to 256, not 512"),
        ("triton", {"device": "cpu"}, 16, "runs on cuda, not cpu"),
        ("flashinfer", {"capability": (9, 0)}, 80, "not 80"),
        ("flashinfer", {"capability": (9, 0), "dtype": "float32"}, 64, r"no torch\.float32 kernel"),
    ],
)
def test_a_backend_that_does_not_fit_is_passed_over_or_refused(backend, settings, head_dim, cause):
    model = tiny_model(head_dim=head_dim, num_hidden_layers=1)
    with pytest.raises(ConfigError, match=cause):
        build_graph(model, attn_backend=backend, **settings)
    assert build_graph(model, **settings)[0].meta["attention_backend"].name != backend


PLUGIN = """\
import torch
from autodeploy.custom_ops import gated_activation
from autodeploy.transforms import Stage, register_pass
from autodeploy.transforms.patterns import Call, Capture

@register_pass(Stage.PATTERN_MATCHER)
def mine(job):
    def rule(edit, root, gate):
        {}

    job.rewrite(Call(gated_activation, Capture("gate"), ...), rule)
"""
SITE = r"node \w+ in model\.layers\.\d\.mlp \(.*modeling_llama\.py:\d+\)"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", rf"at {SITE}: ZeroDivisionError.*mine\.py:9\)"),
        ("edit.amend(root)", f"at {SITE}: .*a rule returns a node.*None"),
        ("return edit.cast(gate, torch.half)", rf"at {SITE}: .*f32\[1, T, 96\] with f16"),
        ("return edit.call(torch.ops.aten.relu_.default, gate)", f"{SITE} works in place"),
        ("return edit.amend(root, gate=edit.amend(root, gate=root))", f"{SITE} needs its own"),
    ],
)
def test_a_pass_that_fails_is_named_with_the_node(tmp_path, body, message):
    (tmp_path / "mine.py").write_text(PLUGIN.format(body))
    with pytest.raises(AutoDeployError, match=f"the pass mine failed.*{message}"):
        exported().deploy(plugins=[tmp_path / "mine.py"], transforms={"mine": {}})


def test_a_plugin_that_does_not_load_or_is_not_named_says_so(tmp_path, caplog):
    (path := tmp_path / "mine.py").write_text(PLUGIN.format("..."))
    assert "mine" not in Pipeline(Layers({"plugins": [path]})).order
    assert "mine runs only if `transforms` names it" in caplog.text
    path.write_text(path.read_text().replace("(Stage.PATTERN_MATCHER)", ""))
    with pytest.raises(ConfigError, match=r"at line 6: .*takes a stage"):
        Pipeline(Layers({"plugins": [path]}))
    path.write_text(PLUGIN.format("...").replace("MATCHER)", "MATCHER, dict)"))
    with pytest.raises(ConfigError, match="must subclass PassOptions"):
        Pipeline(Layers({"plugins": [path]}))


def test_a_plugin_brings_an_op_and_a_kernel_from_the_file_beside_it(tmp_path):
    (tmp_path / "swish_kernels.py").write_text(
        "def swish(x):\n    swish.calls += 1\n    return x / (1 + (-x).exp())\nswish.calls = 0"
    )
    (tmp_path / "mine.py").write_text(
        "import swish_kernels\n"
        "from autodeploy.custom_ops.registry import Implementation, custom_op\n"
        "@custom_op(Implementation('mine', 'swish_kernels'), fake=lambda args: args['x'])\n"
        "def swish(x):\n    return x * x.sigmoid()\n"
        + PLUGIN.format(
            "return edit.call(torch.ops.aten.mul.Tensor, edit.call(swish, gate), root.args[1])"
        )
    )
    with exported().deploy(plugins=[tmp_path / "mine.py"], transforms={"mine": {}}) as llm:
        assert_serves(llm, exported().model)
    assert sys.modules.pop("swish_kernels").swish.calls > 0


def test_an_installed_package_adds_a_pass_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "their_passes.py").write_text(PLUGIN.format("..."))
    (info := tmp_path / "theirs-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[autodeploy.plugins]\ntheirs = their_passes\n")
    built_in = available_passes()
    monkeypatch.syspath_prepend(tmp_path)
    registry._import_installed_passes.cache_clear()
    try:
        order = Pipeline(Layers({"transforms": {"mine": {"after": "match_rope_pattern"}}})).order
    finally:
        registry._REGISTERED.pop("mine", None)
    assert "mine" not in built_in and order[order.index("mine") - 1] == "match_rope_pattern"
