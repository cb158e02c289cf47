import copy
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from autodeploy import (
    CheckpointError,
    ConfigError,
    RequestError,
    auto_deploy,
)
from autodeploy.checkpoint.recipes import Concatenated, Filled, Random, Stored, Transposed
from autodeploy.checkpoint.source import open_checkpoint
from autodeploy.config import Config, Layers
from autodeploy.export.skeleton import build_skeleton
from tests.models import SMALL, VOCAB, assert_serves, greedy, tiny_model

CPU = {"device": "cpu", **SMALL}


@pytest.fixture
def folder(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    return tmp_path


def edit_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if v is not ...})
    )


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").float()


def embedding_tables(llm):
    return [weight for weight in llm.graph.buffers() if weight.shape == (VOCAB, 64)]


def test_a_sharded_float32_folder_without_a_tokenizer_serves_ids(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    with auto_deploy(tmp_path, **CPU) as llm:
        assert_serves(llm, model)
        with pytest.raises(RequestError, match="needs a tokenizer"):
            llm.generate("text")


def test_a_bfloat16_checkpoint_runs_in_float32_on_a_cpu(tmp_path):
    tiny_model().bfloat16().save_pretrained(tmp_path)
    with auto_deploy(tmp_path, **CPU) as llm:
        assert_serves(llm, load(tmp_path))


@pytest.mark.parametrize(("head", "tables"), [("absent", 1), ("equal", 1), ("different", 2)])
def test_tied_embeddings_are_held_once(tmp_path, head, tables):
    model = tiny_model(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    stored = {
        "absent": None,
        "equal": model.lm_head.weight,
        "different": torch.randn(VOCAB, 64) / 8,
    }
    edit_tensors(tmp_path, **{"lm_head.weight": stored[head]})
    with auto_deploy(tmp_path, **CPU) as llm:
        assert_serves(llm, load(tmp_path))
        assert len(embedding_tables(llm)) == tables


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": None}, "has no tensor lm_head.weight"),
        ({UP: None}, f"has no tensor {UP}"),
        ({UP: torch.zeros(3, 64)}, rf"{UP} has shape \[3, 64\], but the config needs \[96, 64\]"),
        ({UP: torch.zeros(96, 64).to(torch.float8_e4m3fn)}, f"{UP} is stored as torch.float8"),
        ({f"{UP}_scale": torch.ones(1)}, f"{UP}_scale has no place"),
        ({UP.replace("1", "2"): torch.ones(96, 64)}, "layers.2.mlp.up_proj.weight has no place"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    edit_tensors(folder, **changes)
    with pytest.raises(CheckpointError, match=message):
        auto_deploy(folder, **CPU)


@pytest.mark.parametrize("damage", ["truncate", "delete"])
def test_a_damaged_shard_is_named(tmp_path, damage):
    tiny_model().save_pretrained(tmp_path, max_shard_size="100KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    os.truncate(shard, shard.stat().st_size - 10) if damage == "truncate" else shard.unlink()
    with pytest.raises(CheckpointError, match=shard.name):
        auto_deploy(tmp_path, **CPU)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
def test_a_malformed_file_is_a_checkpoint_error(folder, name):
    (folder / name).write_text("{ not json")
    with pytest.raises(CheckpointError, match=name.removesuffix(".json")):
        auto_deploy(folder, **CPU)


@pytest.mark.parametrize(
    "model", ["./no/such/folder", "", None, __file__, "~nobody-at-all/x", "a " * 200]
)
def test_what_is_not_a_model_is_refused(model):
    with pytest.raises(CheckpointError, match="folder"):
        auto_deploy(model)


def test_code_in_a_checkpoint_runs_only_when_trusted(folder, monkeypatch):
    marker = folder / "ran"
    (folder / "custom.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(marker)!r}, 'w').close()\n"
        "class Config(LlamaConfig): model_type = 'custom'\n"
        "class Model(LlamaForCausalLM): config_class = Config\n"
    )
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_config(folder, model_type="custom", auto_map=auto_map)
    with pytest.raises(CheckpointError, match="trust_remote_code"):
        auto_deploy(folder, **CPU)
    assert not marker.exists()
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "cache"))
    with auto_deploy(folder, trust_remote_code=True, **CPU) as llm:
        assert_serves(llm, tiny_model())
    assert marker.exists()


def test_model_kwargs_change_the_config(folder):
    model = load(folder)
    del model.model.layers[1]
    with auto_deploy(folder, model_kwargs={"num_hidden_layers": 1}, **CPU) as llm:
        assert_serves(llm, model)
    with pytest.raises(ConfigError, match="nearest: 'num_hidden_layers'"):
        auto_deploy(folder, model_kwargs={"num_hiden_layers": 1})


ORIGINAL = {"factor": 8.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "yarn", **ORIGINAL},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    ],
    ids=["yarn", "llama3"],
)
def test_rope_scaling_in_both_spellings(folder, key, scaling):
    theta = {"rope_theta": 10000.0}
    old_style = {"rope_parameters": ..., "rope_scaling": scaling, **theta}
    edit_config(folder, **old_style if key == "rope_scaling" else {key: scaling | theta})
    with auto_deploy(folder, **CPU) as llm:
        assert_serves(llm, tiny_model(rope_parameters=scaling | theta))
        with pytest.raises(AssertionError):  # the scaling matters
            assert_serves(llm, tiny_model())


@pytest.mark.parametrize("kind", ["type", "rope_type"])
def test_rope_scaling_through_model_kwargs(folder, kind):
    scaled = tiny_model(rope_parameters={"rope_type": "yarn", "rope_theta": 10000.0, **ORIGINAL})
    with auto_deploy(
        folder, model_kwargs={"rope_scaling": {kind: "yarn", **ORIGINAL}}, **CPU
    ) as llm:
        assert_serves(llm, scaled)


def test_a_tokenizer_without_its_vocabulary_is_refused(folder):
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    with pytest.raises(CheckpointError, match="tokenizer"):
        auto_deploy(folder, **CPU)


def test_threads_may_deploy_at_once_and_under_autocast(folder):
    def deploy_and_check(_):
        with torch.autocast("cpu"):
            llm = auto_deploy(folder, **CPU)
        with llm:
            assert_serves(llm, model, lengths=[5])

    model = load(folder)
    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(deploy_and_check, range(3)))) == 3


@pytest.mark.slow
def test_the_thread_that_built_a_process_first_model_may_end(folder):
    program = f"""
import threading
from autodeploy import build_graph

for _ in range(3):
    (thread := threading.Thread(target=build_graph, args=[{str(folder)!r}])).start()
    thread.join()
    overwritten = [bytearray(b"x" * size) for size in range(4000)]
build_graph({str(folder)!r})
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_window_that_use_sliding_window_turns_off(tmp_path):
    tiny_model("qwen2").save_pretrained(tmp_path)
    edit_config(tmp_path, use_sliding_window=False, layer_types=..., max_window_layers=0)
    with auto_deploy(tmp_path, **CPU) as llm:
        assert_serves(llm, load(tmp_path))
        assert {site.options.window for site in llm.graph.meta["attention_sites"]} == {None}


def test_buffers_equal_transformers_when_fresh_memory_holds_nan(tmp_path):
    model = tiny_model("gemma3_text")
    model.save_pretrained(tmp_path)
    torch.use_deterministic_algorithms(True)  # which makes torch.empty fill with NaN
    try:
        assert torch.empty(3).isnan().all()
        checkpoint = open_checkpoint(tmp_path, Layers().validate(Config))
        buffers = dict(build_skeleton(checkpoint, torch.float32, False).named_buffers())
        with auto_deploy(tmp_path, **CPU) as llm:
            assert_serves(llm, model)
    finally:
        torch.use_deterministic_algorithms(False)
    expected = dict(load(tmp_path).named_buffers())
    assert len(expected) >= 3
    torch.testing.assert_close(buffers, expected, rtol=0, atol=0)


def test_a_model_object_is_served_as_it_is_and_never_changed():
    model = tiny_model().train()
    model.model.layers[0].mlp.act_fn = torch.nn.ReLU()  # which its config knows nothing of
    original = copy.deepcopy(model)
    with auto_deploy(model, **CPU) as llm:
        assert model.training and model.config._attn_implementation == "eager"
        torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
        for weight in model.parameters():
            weight.zero_()
        assert_serves(llm, original.eval())


def test_random_weights_have_the_stated_scales_whatever_is_fused(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"has no file model\.safetensors"):
        auto_deploy(folder, **CPU)
    unfused = {name: {"enabled": False} for name in ("fuse_gemms", "fuse_swiglu")}
    unfused["select_kernels"] = {"references": True}
    with (
        auto_deploy(folder, skip_loading_weights=True, **CPU) as fused,
        auto_deploy(folder, skip_loading_weights=True, transforms=unfused, **CPU) as llm,
    ):
        assert abs(llm.graph.model_embed_tokens_weight_random.std() - 1) < 0.05
        assert abs(llm.graph.model_layers_0_mlp_up_proj_weight_random.std() - 0.02) < 0.001
        assert llm.graph.model_norm_weight_random.eq(1).all()
        a, b = (m.generate([5, 6], greedy(1, logprobs=0))[0].outputs[0] for m in (fused, llm))
    assert a.token_ids == b.token_ids
    assert a.logprobs[0][a.token_ids[0]].logprob == pytest.approx(
        b.logprobs[0][a.token_ids[0]].logprob, abs=1e-5
    )


def test_recipes_compose():
    stored = torch.randn(3, 2)
    random = Random("r", (4, 2), torch.float16, 0.0, 1.0)
    parts = Stored("a", (3, 2), torch.float16), Filled("z", (1, 2), torch.float16, 0), random
    cpu = torch.device("cpu")
    found = Transposed.of(Concatenated.of(*parts)).materialize({"a": stored}, cpu)
    expected = torch.cat((stored.half(), torch.zeros(1, 2).half(), random.materialize({}, cpu))).T
    assert torch.equal(found, expected) and found.is_contiguous()
