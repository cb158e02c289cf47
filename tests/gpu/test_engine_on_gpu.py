"""Tiny models through the engine, with CUDA graphs and overlapped steps."""

import logging

import numpy as np
import pytest
import torch

from autodeploy import ConfigError, SamplingParams, auto_deploy
from autodeploy.checkpoint import staging
from tests.models import (
    SMALL,
    assert_matches,
    assert_serves,
    exported,
    greedy,
    random_prompts,
    tiny_model,
)
from tests.yardstick import assert_within_yardstick

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma2", "gemma3_text", "phi3"])
def test_float32_matches_transformers(model_type):
    exporter = exported(model_type)
    with exporter.deploy("cuda") as llm:
        assert "paged_attention: triton x2" in llm.report["select_kernels"].notes
        assert_serves(llm, exporter.model)
        assert_serves(llm, exporter.model, lengths=[21])


@pytest.mark.parametrize(
    "settings",
    [
        {"attn_backend": "torch"},
        {"compile_backend": "torch-simple"},
        {"compile_backend": "torch-compile"},
        {"compile_backend": "torch-opt"},
        {"transforms": {"fuse_add_rms_norm": {"enabled": False}}},
    ],
    ids=str,
)
def test_other_settings_in_float32(settings):
    exporter = exported("gemma2" if "compile_backend" in settings else "llama")
    with exporter.deploy("cuda", **settings) as llm:
        assert_serves(llm, exporter.model)
        assert_serves(llm, exporter.model, lengths=[21])


@pytest.mark.parametrize("model_type", ["mistral", "gpt2"])
def test_bfloat16_meets_the_yardstick(model_type, backend):
    model = tiny_model(model_type, hidden_size=256, head_dim=... if model_type == "gpt2" else 64)
    model = model.to("cuda", torch.bfloat16)
    with auto_deploy(model, attn_backend=backend, **SMALL) as llm:
        assert llm.engine.runner.graphs
        assert_within_yardstick(llm, model, [random_prompts(40), random_prompts(1, 7, 9, seed=1)])


def test_a_float32_checkpoint_runs_in_bfloat16_with_one_log_line(tmp_path, caplog):
    tiny_model().save_pretrained(tmp_path)
    with caplog.at_level(logging.INFO, "autodeploy"), auto_deploy(tmp_path, **SMALL) as llm:
        assert {weight.dtype for weight in llm.graph.buffers()} == {torch.bfloat16}
        assert len(llm.generate([5, 6, 7], greedy())[0].outputs[0].token_ids) == 6
    assert sum("bfloat16" in message for message in caplog.messages) == 1


def test_a_forced_backend_that_lacks_the_head_size_refuses_at_start_up():
    with pytest.raises(ConfigError, match=r"not 24\. These can: triton, torch"):
        auto_deploy(tiny_model(head_dim=24), attn_backend="flashinfer")


def test_three_requests_padded_to_a_graph_of_four(backend):
    model = tiny_model(hidden_size=256, head_dim=64).to("cuda", torch.bfloat16)
    pool = {"tokens_per_block": 4, "max_tokens": 40, "enable_block_reuse": False}
    settings = SMALL | {"kv_cache_config": pool, "cuda_graph_config": {"batch_sizes": [4]}}
    with auto_deploy(model, attn_backend=backend, **settings) as llm:
        pool, caches = llm.engine.scheduler.pool, llm.engine.runner.caches
        pages = [pool.allocate() for _ in range(10)]
        pool.release([pages[index] for index in (9, 7, 5, 4, 2, 0)])  # the others stay taken
        for cache in caches:
            cache.fill_(torch.nan)
        assert_within_yardstick(llm, model, [random_prompts(2, 3, 2)], new_tokens=6)
        for cache in caches:
            touched = (~cache[:10].isnan()).flatten(1).any(1)
            assert touched.nonzero()[:, 0].tolist() == [0, 2, 4, 5, 7, 9]


def test_many_prompts_share_a_large_graph():
    exporter = exported()
    sizes = {"max_num_tokens": 1024, "max_batch_size": 16}
    with exporter.deploy("cuda", cuda_graph_config={"token_counts": [1024]}, **sizes) as llm:
        runner, chosen = llm.engine.runner, []
        choose = runner.shape_for
        runner.shape_for = lambda batch: chosen.append(choose(batch)) or chosen[-1]
        for result in llm.generate(random_prompts(*range(40, 54)), greedy(logprobs=5)):
            assert_matches(exporter.model, result)
        assert any(shape.tokens == 1024 and shape in runner.graphs for shape in chosen)


def test_prompt_ids_may_be_on_any_device():
    (ids,) = random_prompts(9)
    with exported().deploy("cuda") as llm:
        forms = ids, np.array(ids), torch.tensor(ids), torch.tensor(ids).cuda()
        answers = [llm.generate(form, greedy())[0].outputs[0].token_ids for form in forms]
    assert all(answer == answers[0] for answer in answers)


def test_penalties_and_seeds_under_overlap_and_preemption():
    prompts = random_prompts(3, 9, 14, 20)
    penalised = greedy(20, repetition_penalty=1.3, frequency_penalty=0.5, logit_bias={7: 1.0})
    sampled = SamplingParams(max_tokens=20, temperature=0.8, top_k=50, top_p=0.9, seed=3)

    def tokens(llm, prompts, params):
        return [result.outputs[0].token_ids for result in llm.generate(prompts, params)]

    with exported().deploy("cuda", kv_cache_config={"max_tokens": 64}) as llm:
        with exported().deploy("cpu") as on_cpu:
            assert tokens(llm, prompts, penalised) == tokens(on_cpu, prompts, penalised)
        assert tokens(llm, prompts, sampled) == [tokens(llm, [p], sampled)[0] for p in prompts]
        assert llm.stats.preemptions > 0


def test_requests_find_their_kernels_compiled(monkeypatch):
    model = tiny_model(hidden_size=320, intermediate_size=736, head_dim=64, vocab_size=784)
    with auto_deploy(model.to("cuda", torch.bfloat16), max_seq_len=64) as llm:
        late = []
        monkeypatch.setattr(
            "triton.knobs.runtime.jit_cache_hook", lambda **k: late.append(k["repr"])
        )
        llm.generate(random_prompts(*[50] * 30), SamplingParams(max_tokens=3, top_p=0.9))
        assert not late
        llm.generate([5], greedy(presence_penalty=0.5))
        assert late


def test_weights_reach_the_gpu_in_pieces(monkeypatch):
    monkeypatch.setattr(staging, "STAGED_BYTES", 1000)
    source, out = torch.randn(301, 90)[:, 7:57], torch.empty(50, 301, device="cuda").bfloat16()
    staging.copy_stored(source, out.T)
    assert torch.equal(out.T.cpu(), source.bfloat16())


def test_close_frees_the_gpu():
    def allocated_after_one_deployment():
        llm = exported().deploy("cuda", kv_cache_config={"max_tokens": 2**20})
        llm.generate([5], greedy())
        llm.close()
        return llm, torch.cuda.memory_allocated()

    (_, first), (llm, second) = (allocated_after_one_deployment() for _ in range(2))
    assert second - first < llm.memory.pages * llm.memory.page / 2
