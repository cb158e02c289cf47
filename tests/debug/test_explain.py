import json
import subprocess
import sys

import pytest

from autodeploy import ConfigError, explain
from autodeploy.transforms.report import Declined, PassReport
from tests.models import tiny_model

UNFUSED = {"fuse_gemms": {"enabled": False}}  # so that a norm has three readers


def test_declined_sites_fold_into_one_row_with_reason_module_and_source(saved, run):
    arguments = "explain", saved(), "--set", f"transforms={json.dumps(UNFUSED)}"
    runs = {entry["name"]: entry for entry in json.loads(run(*arguments, "--json")[1])["passes"]}
    assert not runs["fuse_gemms"]["enabled"] and runs["fuse_swiglu"]["matches"] == 2
    assert runs["fuse_swiglu"]["seconds"] > 0
    assert sum(sites["count"] for sites in runs["fold_norm"]["declined"]) == 2
    printed = run(*arguments)[1]
    for sites in runs["fold_norm"]["declined"]:
        assert sites["module"] == "model.layers.*.self_attn.q_proj"
        assert "is also used by `linear` in model.layers.*.self_attn" in sites["reason"]
        assert "modeling_llama.py:" in sites["source"]
        assert sites["reason"] in printed and sites["source"] in printed


def test_folding_keeps_numbers_that_are_not_indices():
    sites = [Declined("1.5 in a.3.b", f"model.layers.{n}.mlp", "f:1") for n in (5, 0, 2, 1, 10)]
    folded = PassReport(declined=[*sites, Declined("other", "lm_head", "f:2")]).folded()
    assert list(map(str, folded)) == [
        "declined 5 at model.layers.*.mlp: 1.5 in a.*.b\n        layers 0-2, 5, 10, f:1",
        "declined 1 at lm_head: other\n        f:2",
    ]


def test_one_layer_of_each_kind_for_an_absent_gpu_from_a_bare_config(tmp_path):
    pytest.importorskip("triton")
    tiny_model("deepseek_v3", num_hidden_layers=4).config.save_pretrained(tmp_path)
    result = explain(tmp_path, gpu="H100")
    experts, dense, outside = result.layers
    assert (experts.title, dense.title) == ("model.layers.2 (one of 1-3)", "model.layers.0")
    ops = ["linear", "linear", "paged_mla_attention", "linear", "moe"]
    assert [(k.op, k.backend) for k in experts.kernels] == [(op, "triton") for op in ops]
    assert {"router", "norm", "pdl"} <= set(experts.kernels[-1].parts)
    assert outside.kernels[-1].module == "lm_head"
    assert result.memory.available == 78.5 * 2**30 and result.memory_problem is None

    small = explain(tmp_path, gpu="8.9:0.01")
    (attention,) = (choice for choice in small.backends if choice.op == "paged_mla_attention")
    assert (attention.backend, attention.calls) == ("torch", 4)
    assert "not 8.9" in attention.passed_over["triton"] and "not 8.9" in str(small)
    assert "do not fit" in small.memory_problem and small.memory.pages == 0
    assert small.memory.weights == result.memory.weights


def test_an_unknown_gpu_is_refused_before_the_model_is_opened():
    with pytest.raises(ConfigError, match=r"h100.*such as 9\.0:80; not 'h1000'"):
        explain("./no/such/model", gpu="h1000")


def test_help_and_a_bad_output_path_need_no_torch():
    code = "import sys; sys.modules['torch'] = None; from autodeploy.cli import main; main()"
    arguments = "explain", "model", "--html", "no/such/page.html"
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 2 and "there is no folder no/such" in done.stderr
