"""An FP8 KV cache, against transformers with its keys and values rounded alike."""

import threading

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface

from autodeploy import CheckpointError, auto_deploy
from autodeploy.formats.codes import E4M3
from tests.checkpoint.test_loading import edit_config, edit_tensors
from tests.models import (
    SMALL,
    assert_serves,
    exported,
    greedy,
    random_prompts,
    relative_error,
    tiny_model,
)
from tests.quantization.fixtures import with_fp8_cache
from tests.yardstick import record_logits

# Layer 1's values pass 448 times their scale, and layer 0's are nearly all below FP8's normals.
SCALES = [(0.05, 8.0), (8.0, 0.002)]
SPELLINGS = [("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_proj.output_scale")]


@pytest.fixture(autouse=True)
def forget_registered_attention(monkeypatch):
    """Left registered, `with_fp8_cache`'s function would keep later graphs out of the cache."""
    for interface in (AttentionInterface, AttentionMaskInterface):
        monkeypatch.setattr(interface, "_global_mapping", dict(interface._global_mapping))


def save_with_scales(model, folder, scales=SCALES):
    model.save_pretrained(folder)
    changes = {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor(scale)
        for layer, pair in enumerate(scales)
        for name, scale in zip(SPELLINGS[layer], pair, strict=True)
    }
    edit_tensors(folder, **changes, **{"model.layers.0.self_attn.k_zero_point": torch.zeros(1)})
    return folder


def deploy(folder, device="cpu", dtype="auto"):
    cache = {"tokens_per_block": 4, "dtype": dtype}
    return auto_deploy(folder, device=device, dtype="float32", **SMALL | {"kv_cache_config": cache})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_layers_scales_apply_in_prefill_and_decode_and_clamp(tmp_path, device):
    folder = save_with_scales(model := tiny_model(), tmp_path)
    with deploy(folder, device) as llm:
        for cache in llm.engine.runner.caches:
            cache.view(torch.uint8).fill_(0x7F)  # NaN
        assert_serves(llm, with_fp8_cache(model, SCALES))
        assert_serves(llm, model, lengths=[21])
        assert (llm.engine.runner.caches[1][:, 1].float().abs() == 448).any()
        assert llm.memory.page == 2 * (2 * 2 * 4 * 16)  # a byte for each value


def test_a_named_dtype_overrides_the_checkpoint(tmp_path):
    with deploy(save_with_scales(model := tiny_model(), tmp_path), dtype="float32") as llm:
        assert_serves(llm, model)
    edit_config(tmp_path, quantization_config={"quant_algo": None, "kv_cache_scheme": "NVFP4"})
    with pytest.raises(CheckpointError, match=r"is in nvfp4; set kv_cache_config\.dtype"):
        deploy(tmp_path)
    with deploy(tmp_path, dtype="fp8") as llm:
        assert_serves(llm, with_fp8_cache(model, [(1, 1)] * 2))


def test_without_scales_in_the_checkpoint_they_are_one():
    with exported().deploy(kv_cache_config={"dtype": "fp8"}) as llm:
        assert_serves(llm, with_fp8_cache(tiny_model(), [(1, 1)] * 2))


def test_a_layer_without_the_scales_that_others_have_is_named_unless_excluded(tmp_path):
    with pytest.raises(CheckpointError, match=r"no k_scale for model\.layers\.1\.self_attn"):
        deploy(save_with_scales(tiny_model(), tmp_path, SCALES[:1]))
    edit_config(tmp_path, quantization_config={"quant_algo": None, "ignore": ["model.layers.1*"]})
    with deploy(tmp_path) as llm:
        assert [cache.dtype for cache in llm.engine.runner.caches] == [E4M3, torch.float32]


def test_latents_are_cached_in_fp8():
    logits = []
    for dtype in ("fp8", "auto"):
        with exported("deepseek_v3").deploy(kv_cache_config={"dtype": dtype}) as llm:
            assert (llm.engine.runner.caches[0].dtype == E4M3) == (dtype == "fp8")
            recorded = record_logits(llm)
            llm.generate(random_prompts(30), greedy(1))
        logits.append(torch.stack(list(recorded.values())))
    assert 1e-3 < relative_error(*logits) < 0.1


def check_under_load(folder, model, scales, **settings):
    """One prompt alone, then among 32 others that join while it decodes."""
    (prompt,), steps = random_prompts(37), 48
    others = random_prompts(*range(1, 192, 6), seed=1)
    params = greedy(steps, logit_bias={9: 1e4})  # the same tokens, whichever way near ties fall
    cache = {"tokens_per_block": 4, "enable_block_reuse": False, "max_tokens": 8192}
    with auto_deploy(folder, max_num_tokens=128, kv_cache_config=cache, **settings) as llm:
        assert llm.engine.runner.caches[0].dtype == E4M3
        recorded, sizes, results = record_logits(llm), [], []
        run, joined = llm.engine.runner.run, threading.Event()

        def rows(ids):
            return torch.stack([recorded[tuple(ids), len(ids) - 1 + step] for step in range(steps)])

        def run_and_let_others_join(batch):
            if len(sizes) == 5:
                joiner.start()
                while llm.engine._commands.empty():
                    joined.wait(0.001)
            sizes.append(len(batch))
            return run(batch)

        llm.generate(prompt, params)
        alone = rows(prompt)
        joiner = threading.Thread(target=lambda: results.extend(llm.generate(others, params)))
        llm.engine.runner.run = run_and_let_others_join
        llm.generate(prompt, params)
        joiner.join()
    assert sizes[:6] == [1] * 6 and max(sizes) == 33 and len(results) == 32

    def reference(ids):
        ids = torch.tensor([ids + [9] * (steps - 1)])
        return model(ids, use_cache=False).logits[0, -steps:].to(alone.device)

    exact = [reference(ids) for ids in (prompt, *others)]
    with_fp8_cache(model, scales)
    rounding = relative_error(reference(prompt), exact[0])  # all that FP8 may cost
    assert relative_error(rows(prompt), alone) < rounding < 0.1
    for ids, wanted in zip((prompt, *others), exact, strict=True):
        assert relative_error(rows(ids), wanted) < 1.5 * relative_error(reference(ids), wanted)


def test_the_same_logits_alone_and_under_load(tmp_path):
    scales = [(0.05, 8.0), (8.0, 0.05)]
    folder = save_with_scales(model := tiny_model(), tmp_path, scales)
    check_under_load(folder, model, scales, device="cpu")


@pytest.mark.gpu
def test_the_same_logits_alone_and_under_load_on_a_gpu(tmp_path, backend):
    scales = [(0.05, 8.0), (8.0, 0.05)]
    model = tiny_model(hidden_size=256, head_dim=64).bfloat16()
    folder = save_with_scales(model, tmp_path, scales)
    model = type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    check_under_load(folder, model.requires_grad_(False), scales, attn_backend=backend)
