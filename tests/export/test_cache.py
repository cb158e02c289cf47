"""The cache of exported graphs."""

import errno
import gc
import json
import logging
import os
import shutil
import subprocess
import sys
import zipfile
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import ROPE_INIT_FUNCTIONS, AttentionInterface, masking_utils
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama

from autodeploy import ConfigError, auto_deploy, build_graph
from autodeploy.checkpoint.source import open_checkpoint
from autodeploy.config import Layers
from autodeploy.export import cache, exporter, hooks, packing
from autodeploy.export.canonical import canonical_graph
from autodeploy.export.fingerprint import UnknownCodeError, fingerprint
from autodeploy.export.serialization import deserialize
from autodeploy.export.skeleton import build_skeleton
from autodeploy.transforms import Pipeline
from tests.checkpoint.test_loading import edit_config
from tests.export.graphs import described, from_the_cache
from tests.models import SMALL, assert_serves, tiny_model


@pytest.fixture(scope="module")
def model():
    return tiny_model(num_hidden_layers=1)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture(scope="module")
def traced(folder, tmp_path_factory):
    """What a first build gives, and the entry that it leaves."""
    graphs = tmp_path_factory.mktemp("graphs")
    first = build(folder, graphs)
    (entry,) = graphs.iterdir()
    return first, entry


def build(folder, graphs, **settings):
    return described(*build_graph(folder, device="cpu", graph_cache=graphs, **settings))


def key(folder, dtype=torch.float32, length=256, **settings):
    checkpoint = open_checkpoint(folder, Pipeline(Layers(None, settings)).config)
    return fingerprint(build_skeleton(checkpoint, dtype, False), length, canonical_graph)


def test_a_second_start_reads_the_graph_and_serves_it(model, folder, traced):
    first, entry = traced
    with from_the_cache():
        assert build(folder, entry.parent) == first
        llm = auto_deploy(folder, SMALL, device="cpu", graph_cache=entry.parent)
    with llm:
        assert_serves(llm, model)


def test_passes_and_plugins_are_not_cached(folder, traced):
    first, entry = traced
    plugin = {"plugins": ["examples/fuse_add_layer_norm.py"]}
    passes = {"fuse_add_layer_norm": {}, "fuse_gemms": {"enabled": False}}
    with from_the_cache():
        nodes, report, *_ = build(folder, entry.parent, transforms=passes, **plugin)
    assert "fuse_add_layer_norm" in report and nodes != first[0]


@pytest.mark.slow
def test_processes_that_start_at_once_share_one_entry(folder, tmp_path):
    code = f"import autodeploy; autodeploy.build_graph({str(folder)!r}, device='cpu')"
    settings = [{"XDG_CACHE_HOME": str(tmp_path), "PYTHONHASHSEED": n, "_": n} for n in "12"]
    both = [subprocess.Popen([sys.executable, "-c", code], env=os.environ | s) for s in settings]
    assert [process.wait() for process in both] == [0, 0]
    (entry,) = (tmp_path / "autodeploy" / "graphs").iterdir()
    assert zipfile.ZipFile(entry).testzip() is None


def test_the_key_covers_the_config_the_dtype_and_the_length(folder):
    changes = [
        {},
        {"dtype": torch.bfloat16},
        {"length": 255},
        {"model_kwargs": {"rms_norm_eps": 1e-4}},
        {"model_kwargs": {"hidden_act": "gelu"}},
        {"model_kwargs": {"rope_parameters": {"rope_theta": 500.0}}},
    ]
    keys = [key(folder, **change) for change in changes]
    assert len(set(keys)) == len(changes) and key(folder) == keys[0]


def test_the_key_covers_installed_packages_and_sources(folder, tmp_path, monkeypatch):
    def fresh_key():
        module._installation.cache_clear()
        return key(folder)

    module = sys.modules[fingerprint.__module__]
    (source := tmp_path / "unreached.py").write_text("1")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        patch.setattr(module.transformers, "__path__", [str(tmp_path)])
        keys = {fresh_key()}
        source.write_text("12")
        keys.add(fresh_key())
        (tmp_path / "kernels-1.0.dist-info").mkdir()
        keys.add(fresh_key())
    assert len(keys | {fresh_key()}) == 4


def test_the_key_covers_the_environment_that_code_mentions(folder, monkeypatch):
    usual = key(folder)
    monkeypatch.setenv("SOMETHING_ELSE", "1")
    assert key(folder) == usual
    monkeypatch.setenv("FLASH_ATTENTION_DETERMINISTIC", "1")
    assert key(folder) != usual


@pytest.mark.slow
def test_remote_code_is_not_cached(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "hf"))
    remote = shutil.copytree(folder, tmp_path / "remote")
    code = "from transformers import LlamaForCausalLM\nclass Remote(LlamaForCausalLM): ...\n"
    (remote / "remote.py").write_text(code)
    edit_config(remote, auto_map={"AutoModelForCausalLM": "remote.Remote"})
    settings = {"trust_remote_code": True, "graph_cache": str(tmp_path / "graphs")}
    program = f"import autodeploy; autodeploy.build_graph({str(remote)!r}, **{settings})"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert (tmp_path / "hf").exists() and not (tmp_path / "graphs").exists()


def mine(*args, **kwargs):
    raise NotImplementedError


@pytest.mark.parametrize(
    "patch",
    [
        mock.patch.object(modeling_llama, "rotate_half", mine),
        mock.patch.object(modeling_llama, "rotate_half"),
        mock.patch.object(modeling_llama.LlamaMLP, "forward", mine),
        mock.patch.object(modeling_llama, "LlamaMLP", type("Mine", (modeling_llama.LlamaMLP,), {})),
        mock.patch.object(masking_utils, "causal_mask_function", mine),
        mock.patch.object(SiLUActivation, "forward", mine),
        mock.patch.object(nn.Linear, "forward", mine),
        mock.patch.object(nn.functional, "silu", mine),
        mock.patch.object(torch, "rsqrt", mine),
        mock.patch.object(torch.Tensor, "pow", mine),
        mock.patch.dict(AttentionInterface._global_mapping, {hooks.IMPLEMENTATION: mine}),
        mock.patch.dict(ROPE_INIT_FUNCTIONS, {"dynamic": mine}),
        mock.patch.dict(nn.modules.module._global_forward_hooks, {0: mine}),
    ],
)
def test_the_users_own_code_has_no_key(folder, patch):
    with patch, pytest.raises(UnknownCodeError, match=r"test_cache\.py|mock\.py"):
        key(folder)


@pytest.mark.parametrize(
    "change",
    [
        (modeling_llama, "rotate_half", torch.neg),
        (modeling_llama.rotate_half, "__code__", mine.__code__),
        (modeling_llama.repeat_kv, "__defaults__", (2,)),
        (SiLUActivation, "forward", nn.ReLU.forward),
        (packing, "TOKEN_WISE", packing.TOKEN_WISE | {"cumprod"}),
    ],
)
def test_installed_code_that_is_rearranged_has_another_key(folder, change):
    usual = key(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*change)
        assert key(folder) != usual
    assert key(folder) == usual


def test_a_patched_model_is_traced_and_leaves_no_entry(folder, traced, monkeypatch, caplog):
    first, entry = traced
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x.tanh())
    with caplog.at_level(logging.INFO, "autodeploy"):
        assert build(folder, entry.parent) != first
    assert list(entry.parent.iterdir()) == [entry] and "test_cache.py" in caplog.text


@pytest.fixture
def quickly(folder, traced, monkeypatch):
    """Builds for which tracing is a copy of the first graph, and the list of those tracings."""
    entry, tracings = traced[1], []
    graph = cache._read(entry, 256)
    monkeypatch.setattr(cache, "fingerprint", lambda *roots: entry.stem)
    for module in (cache, exporter):
        monkeypatch.setattr(
            module,
            "canonical_graph",
            lambda *_: tracings.append(1) or exporter.Exported(graph, {}, 0, 0).copy_graph(),
        )
    return tracings


def flip_a_digit(data):
    assert b"1e-06" in data
    return data.replace(b"1e-06", b"1e-05")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        flip_a_digit,
        lambda data: data.replace(data[30:94], b"0" * 64),  # an entry of another key
    ],
)
def test_a_damaged_entry_is_rebuilt(folder, traced, tmp_path, quickly, damage):
    first, entry = traced
    (tmp_path / entry.name).write_bytes(damage(entry.read_bytes()))
    assert build(folder, tmp_path) == build(folder, tmp_path) == first and len(quickly) == 1


@pytest.mark.parametrize(
    ("target", "kwargs", "weight"),
    [
        ({"named": "print"}, {}, None),
        ({"aten": "add.__class__"}, {}, None),
        ({"aten": "from_file.default"}, {}, None),
        ({"named": "attention"}, {"a b": 1}, None),
        ("a b", {}, {"Stored": ["w", {"tuple": [1]}, {"named": "torch.float32"}]}),
    ],
)
def test_an_entry_can_name_only_ops(target, kwargs, weight):
    rows = [["x", target, {"tuple": []}, kwargs, weight, {}]]
    with pytest.raises((KeyError, ValueError), match=r"print|no graph calls|would paste"):
        deserialize([json.dumps([rows, {"tuple": [{"node": "x"}]}]).encode()], 256)


def test_a_folder_that_cannot_be_written_stops_nothing(folder, traced, tmp_path, quickly):
    (tmp_path / "file").touch()
    assert build(folder, tmp_path / "file" / "graphs") == traced[0]
    with mock.patch.object(zipfile.ZipFile, "writestr", side_effect=OSError(errno.ENOSPC, "full")):
        assert build(folder, tmp_path / "full") == traced[0]
    assert not list((tmp_path / "full").iterdir())


def test_the_entries_used_last_are_kept(folder, traced, tmp_path, quickly, monkeypatch):
    entry = traced[1]
    names = [f"{'a' * 64}.graph.0f", f"{'b' * 64}.graph", "mine.graph", f"{'c' * 64}.graph"]
    for age, name in enumerate(names):
        os.utime(shutil.copy(entry, tmp_path / name), (age, age))
    monkeypatch.setattr(cache, "MAX_BYTES", 2.5 * entry.stat().st_size)
    build(folder, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {entry.name, *names[2:]}
    os.utime(tmp_path / entry.name, (0, 0))
    build(folder, tmp_path)
    assert (tmp_path / entry.name).stat().st_mtime > 0 and len(quickly) == 1


def test_the_setting_chooses_the_folder(model, folder, traced, tmp_path, quickly, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    for source, setting in ((folder, False), (folder, None), (model, True)):
        build(source, setting)
    assert not list(tmp_path.iterdir())
    build_graph(folder, device="cpu")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    build(folder, True)
    build(folder, "~/mine")
    places = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("*.graph")}
    assert places == {"xdg/autodeploy/graphs", "home/.cache/autodeploy/graphs", "home/mine"}
    with pytest.raises(ConfigError, match="graph_cache: input should be true, false or a folder"):
        build(folder, 3)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(folder, traced, enabled):
    try:
        gc.enable() if enabled else gc.disable()
        build(folder, traced[1].parent)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_the_key_tells_apart_code_that_differs_only_in_a_constant():
    bodies = ["x[1:]", "x[2:]", "x + 1", "x + 1.0", "x in {1, 2}", "x in {1, 3}", "x[1:]"]
    keys = [fingerprint(eval(f"lambda x: lambda: {body}", {})) for body in bodies]
    assert len(set(keys[:-1])) == len(bodies) - 1 and keys[-1] == keys[0]
