"""What is stored decides how a layer is read, and what cannot be read is named."""

import json

import pytest
import torch
from safetensors.torch import load_file

from autodeploy import CheckpointError, UnsupportedModelError, auto_deploy
from autodeploy.checkpoint.module_names import ModuleNames
from autodeploy.formats.codes import E4M3
from tests.checkpoint.test_loading import edit_config, edit_tensors
from tests.models import SMALL, VOCAB, assert_serves, tiny_model
from tests.quantization.fixtures import copy_of, dequantized_model, formats

CPU = {"device": "cpu", **SMALL}
LAYER = "model.layers.0."
UP, K = f"{LAYER}mlp.up_proj.", f"{LAYER}self_attn.k_proj."


def as_fp8(model, folder, chosen):
    """Save `model` with FP8 in the chosen modules, and leave it holding what that stands for."""
    model.save_pretrained(folder)
    changes = {}
    for name, module in model.named_modules():
        if chosen(name):
            scale = module.weight.abs().max() / 448
            codes = (module.weight / scale).to(E4M3)
            changes |= {f"{name}.weight": codes, f"{name}.weight_scale": scale}
            module.weight.copy_(codes.float() * scale)
    edit_tensors(folder, **changes)


def test_unequal_scales_survive_fusion(tmp_path):
    folder = copy_of("ct-nvfp4", tmp_path)
    scales = {"mlp.gate": 0.01, "mlp.up": 0.08, "self_attn.q": 0.02, "self_attn.k": 0.03}
    stored, changes = load_file(folder / "model.safetensors"), {}
    for index, (name, scale) in enumerate(scales.items()):
        prefix = f"{LAYER}{name}_proj."
        blocks = stored[f"{prefix}weight_scale"].float() / stored[f"{prefix}weight_global_scale"]
        changes[f"{prefix}weight_scale"] = (blocks / scale).to(E4M3)
        changes[f"{prefix}weight_global_scale"] = torch.tensor([1 / scale])
        changes[f"{prefix}input_global_scale"] = torch.tensor([index + 2.0])
    edit_tensors(folder, **changes)
    with auto_deploy(folder, **CPU) as llm:
        assert_serves(llm, dequantized_model(folder))
        passes = "match_nvfp4_swiglu_pattern", "fuse_nvfp4_swiglu", "fuse_gemms", "fuse_swiglu"
        assert [llm.report[name].matches for name in passes] == [1, 1, 1, 0]
        assert formats(llm) == ["nvfp4"] * 4 + [None]


def test_layers_left_unquantized_stay_apart_with_the_reason(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    as_fp8(model, tmp_path, lambda name: name.endswith("_proj") and name[-6] not in "kp")
    with auto_deploy(tmp_path, **CPU) as llm:
        assert_serves(llm, model)
        assert formats(llm) == ["fp8", None, "fp8", "fp8", None, "fp8", None]
        site = llm.report["fuse_gemms"].declined[0]
        assert site.module.endswith("k_proj") and llm.report["fuse_gemms"].matches == 1
        assert "k_proj.weight is in no quantized format, and" in site.reason
        assert "gate_proj.weight in weight-only fp8" in llm.report["fuse_swiglu"].declined[0].reason


IGNORED = ["mlp.gate", "model.layers.1", "*.self_attn.*", "re:.*down_proj$"]


def test_ignore_entries_name_whole_components():
    modules = [name for name, _ in tiny_model(num_hidden_layers=12).named_modules()]
    kept = [m for m in modules if m.endswith("_proj") and m not in ModuleNames(IGNORED)]
    layers = [0, *range(2, 12)]
    assert kept == [f"model.layers.{n}.mlp.{p}_proj" for n in layers for p in ("gate", "up")]
    assert "model.layers.3.mlp.gate" in ModuleNames(IGNORED)
    assert [m for m in ("a.b", "a.bc.d", "xa.b", "a.c") if m in ModuleNames(["a.b*"])] == [
        "a.b",
        "a.bc.d",
    ]


@pytest.mark.parametrize("random", [False, True])
def test_stored_dtypes_decide_and_ignore_lists_only_stand_in_for_them(tmp_path, caplog, random):
    def chosen(name):  # the config is wrong about layer 0's `down_proj` and layer 5
        gate_or_up = name.endswith(("gate_proj", "up_proj"))
        return name == f"{LAYER}mlp.down_proj" or (gate_or_up and name.split(".")[2] not in "15")

    model = tiny_model(num_hidden_layers=12)
    as_fp8(model, tmp_path, chosen)
    edit_config(tmp_path, quantization_config={"quant_algo": "fp8", "ignore": IGNORED})
    with caplog.at_level("INFO"), auto_deploy(tmp_path, skip_loading_weights=random, **CPU) as llm:
        quantized = [divmod(at, 4) for at, format in enumerate(formats(llm)) if format]
        if random:
            assert quantized == [(layer, 2) for layer in (0, *range(2, 12))]
        else:
            assert quantized == [(0, 2), (0, 3), *((n, 2) for n in (2, 3, 4, *range(6, 12)))]
            assert f"though the config excludes it: {LAYER}mlp.down_proj.weight" in caplog.text
            assert_serves(llm, model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("tied", "host"), [(False, []), (False, ["embed_*"]), (True, ["embed_*"])])
def test_an_fp8_embedding_table_stays_fp8_though_it_is_ignored(tmp_path, device, tied, host):
    model = tiny_model(tie_word_embeddings=tied)
    as_fp8(model, tmp_path, lambda name: name.endswith("embed_tokens"))
    edit_config(tmp_path, quantization_config={"quant_algo": "FP8", "ignore": ["*embed_tokens"]})
    with auto_deploy(
        tmp_path, device=device, dtype="float32", host_embeddings=host, **SMALL
    ) as llm:
        assert_serves(llm, model)
        assert_serves(llm, model, lengths=[9])
        tables = [weight for weight in llm.graph.buffers() if weight.shape == (VOCAB, 64)]
        (table,) = (weight for weight in tables if weight.itemsize == 1)
        assert len(tables) == (1 if tied else 2) and formats(llm)[0] == "fp8"
        offloaded = device == "cuda" and bool(host) and not tied
        assert (table.is_pinned(), table.is_cuda) == (offloaded, device == "cuda" and not offloaded)
        held = [w for w in llm.graph.buffers() if w.device.type == device]
        assert llm.memory.weights == sum(w.numel() * w.itemsize for w in held)


ONE = torch.ones(())
DAMAGE = [
    (
        "modelopt-fp8",
        {f"{UP}weight_scale": None},
        f"{UP}weight is stored as .* no {UP}weight_scale",
    ),
    ("modelopt-nvfp4", {f"{UP}weight_scale_2": None}, f"there is no {UP}weight_scale_2"),
    ("ct-nvfp4", {f"{UP}weight_global_scale": None}, f"there is no {UP}weight_global_scale"),
    ("ct-fp8", {f"{UP}weight": torch.ones(64, 128)}, f"{UP}(input|weight)_scale has no place"),
    ("ct-fp8", {f"{UP}pre_quant_scale": torch.ones(128)}, f"{UP}pre_quant_scale has no place"),
    ("ct-fp8", {f"{UP}weight_scale": torch.ones(3, 1)}, rf"{UP}weight_scale has shape \[3, 1\]"),
    ("ct-fp8", {f"{UP}weight": torch.ones(64, 128).char()}, f"{UP}weight is stored as torch.int8"),
    ("ct-nvfp4", {f"{UP}weight_packed": torch.ones(64, 60).byte()}, "whole groups of 16"),
    ("ct-nvfp4", {f"{UP}weight_scale": torch.ones(64, 8)}, f"{UP}weight_scale is stored as"),
    ("ct-nvfp4", {f"{UP}weight": torch.ones(64, 128)}, f"{UP}weight both quantized and not"),
    ("ct-w4a16", {f"{UP}weight_shape": torch.tensor([64, 64])}, f"{UP}weight_packed has shape"),
    ("awq", {f"{UP}qzeros": None}, f"there is no {UP}qzeros"),
    ("gptq-reordered", {f"{UP}g_idx": torch.zeros(128).int()}, f"{UP}g_idx does not make"),
    ("gptq-reordered", {f"{UP}g_idx": None}, f"there is no {UP}g_idx"),
    ("ct-w4a16-asymmetric-moe", {f"{K}weight_zero_point": None}, f"no {K}weight_zero_point"),
    ("ct-fp8", {f"{UP}weight_zero_point": torch.ones(1)}, f"{UP}weight_zero_point has no place"),
    ("gptq-reordered", {f"{UP}bias": torch.ones(64)}, f"{UP}bias has no place"),
    ("awq-moe", {f"{LAYER}mlp.experts.2.up_proj.scales": None}, "no .*experts.2.up_proj.scales"),
    ("mxfp4-moe", {f"{LAYER}mlp.experts.down_proj_scales": None}, "no .*down_proj_scales"),
    ("modelopt-fp8", {f"{K}k_scale": None}, "v_proj.v_scale, but no k_scale"),
    ("modelopt-fp8", {f"{K}k_scale": ONE * 0}, "a scale must be positive"),
    ("modelopt-fp8", {f"{K}k_scale": torch.ones(3)}, "there are 2 KV heads"),
    ("modelopt-fp8", {f"{LAYER}mlp.kv_scale": ONE}, "mlp.kv_scale has no place"),
]


@pytest.mark.parametrize(("name", "changes", "message"), DAMAGE, ids=range(len(DAMAGE)))
def test_a_missing_unused_or_misshapen_tensor_is_named(tmp_path, name, changes, message):
    edit_tensors(folder := copy_of(name, tmp_path), **changes)
    with pytest.raises(CheckpointError, match=message):
        auto_deploy(folder, **CPU)


def ct_with(weights, **others):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **others}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantization method is bitsandbytes; autodeploy reads"),
        ({"quant_algo": "NVFP4_AWQ"}, "ModelOpt algorithm is NVFP4_AWQ"),
        ({"quant_method": "gptq", "bits": 8}, "number of bits is 8"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "GPTQ layout is marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ layout is gemv"),
        (ct_with({"type": "int", "num_bits": 8}), "weight type is int8"),
        (ct_with({"num_bits": 4}, transform_config={"config_groups": {}}), "rotated"),
        (ct_with({"num_bits": 4}, ignore=["re:("]), "malformed"),
        (..., "qweight is packed, but config.json declares neither"),
    ],
)
def test_an_unknown_format_is_refused_by_name(tmp_path, config, message):
    edit_config(folder := copy_of("awq", tmp_path), quantization_config=config)
    with pytest.raises(CheckpointError, match=message):
        auto_deploy(folder, **CPU)


@pytest.mark.parametrize("where", ["config.json", "hf_quant_config.json", "nested"])
def test_modelopt_may_write_either_config(tmp_path, where):
    beside = (folder := copy_of("modelopt-nvfp4", tmp_path)) / "hf_quant_config.json"
    if where != "config.json":
        nested = json.loads(beside.read_text()) if where == "nested" else ...
        edit_config(folder, quantization_config=nested)
    if where != beside.name:
        beside.unlink()
    with auto_deploy(folder, skip_loading_weights=True, **CPU) as llm:
        assert formats(llm) == ["nvfp4"] * 4 + [None]
        assert llm.engine.runner.caches[0].dtype == E4M3


@pytest.mark.parametrize("producer", [{"checkpoint_format": "gptq_v2"}, {"meta": "gptqmodel:5"}])
def test_gptqs_other_zero_points(tmp_path, producer):
    expected = dequantized_model(folder := copy_of("gptq-moe", tmp_path)).state_dict()
    if "meta" not in producer:
        stored = load_file(folder / "model.safetensors").items()
        edit_tensors(folder, **{k: v + 0x11111111 for k, v in stored if k.endswith("qzeros")})
    edit_config(folder, quantization_config={"quant_method": "gptq", "group_size": 32, **producer})
    torch.testing.assert_close(dequantized_model(folder).state_dict(), expected, rtol=0, atol=0)


def test_a_gptq_zero_point_of_zero_wraps_around(tmp_path):
    def weight(nibbles):
        edit_tensors(folder, **{f"{K}qzeros": torch.full((4, 4), nibbles, dtype=torch.int32)})
        return dequantized_model(folder).get_parameter(f"{K}weight")

    folder = copy_of("gptq-moe", tmp_path)
    step = load_file(folder / "model.safetensors")[f"{K}scales"].T.repeat_interleave(32, 1).float()
    torch.testing.assert_close(weight(-1) - weight(0), step)  # zero points of 0 and of 1


def test_a_quantized_model_object_is_refused():
    model = tiny_model()
    model.config.quantization_config = {"quant_method": "awq"}
    with pytest.raises(UnsupportedModelError, match="pass its id or folder"):
        auto_deploy(model)
