import pytest
import torch

from autodeploy import ConfigError, build_graph
from autodeploy.graph.nodes import op_name
from tests.models import exported, tiny_model


def test_a_dump_lists_each_changed_graph_and_touches_no_other_file(tmp_path):
    (tmp_path / "build-001").mkdir()
    (mine := tmp_path / "build-001" / "00-export.txt").write_text("mine")
    (tmp_path / "build-002").symlink_to(tmp_path / "elsewhere")
    with exported().deploy(dump_dir=tmp_path) as llm:
        changed = [name for name, entry in llm.report.items() if entry.changed]
    assert mine.read_text() == "mine" and not (tmp_path / "elsewhere").exists()
    assert "fuse_swiglu" in changed and "fuse_moe" not in changed
    folder = tmp_path / "build-003"
    assert [path.stem[3:] for path in sorted(folder.glob("*.txt"))] == ["export", *changed]
    assert [path.stem[3:] for path in sorted(folder.glob("*.diff"))] == changed

    lines = next(folder.glob("*fuse_swiglu.diff")).read_text().splitlines()
    added = [line for line in lines if line.startswith("+linear") and "gated" in line]
    assert len(added) == 2 and sum(line.startswith("-gated_activation") for line in lines) == 2
    assert ": f32[1, T, 96] = linear(" in added[0] and "activation='silu', gated=True" in added[0]
    assert "# model.layers.0.mlp, modeling_llama.py:" in added[0]
    with pytest.raises(ConfigError, match=r"dump_dir .* cannot be written"):
        exported().deploy(dump_dir=mine)


def test_stop_after_gives_the_graph_of_that_moment():
    model = tiny_model(num_hidden_layers=1)
    graph, report = build_graph(model, stop_after="match_swiglu_pattern")
    names = set(map(op_name, graph.graph.nodes))
    assert {"gated_activation", "attention"} <= names and "silu" not in names
    assert list(report)[-1] == "match_swiglu_pattern" and all(w.is_meta for w in graph.buffers())
    graph, report = build_graph(model, stop_after="export")
    assert "silu" in set(map(op_name, graph.graph.nodes)) and not report
    graph, _ = build_graph(model, device="cpu", stop_after="load_weights")
    assert any(torch.equal(w, model.model.norm.weight) for w in graph.buffers() if w.ndim == 1)
    with pytest.raises(ConfigError, match=r"export, .*fuse_gemms.*not 'fuse_gems'"):
        build_graph(model, stop_after="fuse_gems")
    with pytest.raises(ConfigError, match="needs the device"):
        build_graph(model, stop_after="load_weights", capability=(9, 0))
