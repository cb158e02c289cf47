"""Windowed and chunked layers give back the pages that they have passed."""

import functools
import random

import numpy as np
import pytest
import torch

from autodeploy import ConfigError, RequestError, auto_deploy
from autodeploy.config import Layers
from autodeploy.custom_ops.block_table import BlockTable, most_blocks
from autodeploy.custom_ops.registry import Support
from autodeploy.custom_ops.step import StepShape
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.runtime.sequence import Sampling, Sequence
from autodeploy.transforms import Pipeline
from autodeploy.transforms.cache_init.assign_block_tables import _cut
from tests.models import (
    SMALL,
    Exporter,
    assert_matches,
    exported,
    greedy,
    random_prompts,
    tiny_model,
)
from tests.tiny import build
from tests.yardstick import assert_within_yardstick

SLIDING, FULL = "sliding_attention", "full_attention"
MIXED = {"num_hidden_layers": 6, "layer_types": [SLIDING, SLIDING, FULL] * 2}
MODELS = {
    "mixed": lambda: tiny_model("gemma3_text", **MIXED),
    "only windows": lambda: tiny_model("mistral"),
    "chunks": lambda: build("llama4_text", attention_chunk_size=10),
    # Its full layers have wider heads, and its last three use earlier layers' K and V.
    "unequal and shared": lambda: build(
        "gemma4_unified_text", sliding_window=8, num_hidden_layers=9, num_kv_shared_layers=3,
        layer_types=[SLIDING, SLIDING, FULL] * 3,
    ),
    "recurrent": lambda: with_window(build("lfm2"), 8),
}  # fmt: skip


def with_window(model, window):
    """No recurrent type of transformers has a window, so one is put into the mask."""
    from transformers.masking_utils import create_sliding_window_causal_mask

    def narrow(module, args, kwargs):
        mask = create_sliding_window_causal_mask(module.config, kwargs["hidden_states"], None, None)
        return args, kwargs | {"attention_mask": mask}

    model.config.sliding_window = window
    for name, module in model.named_modules():
        if name.endswith("self_attn"):
            module.register_forward_pre_hook(narrow, with_kwargs=True)
    return model


@functools.cache
def exporter(name):
    return exported("mistral") if name == "only windows" else Exporter(MODELS[name]())


def deploy_cramped(name, device="cpu", max_tokens=56):
    llm = exporter(name).deploy(device, kv_cache_config={"max_tokens": max_tokens})
    for cache in llm.engine.runner.caches:
        cache.fill_(torch.nan)
    return llm


def prompts(*lengths):
    return random_prompts(*lengths, vocab=240)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MODELS)
def test_requests_longer_than_the_pool_match_transformers(name, device):
    with deploy_cramped(name, device) as llm:
        llm.engine.overlaps = True
        results = llm.generate(prompts(60, 3, 21, 9), greedy(14, logprobs=3))
        results += llm.generate(prompts(61), greedy(3, logprobs=3, prompt_logprobs=3))
        assert llm.stats.free_pages == llm.stats.total_pages
    assert [len(result.outputs[0].token_ids) for result in results] == [14] * 4 + [3]
    for result in results:
        assert_matches(exporter(name).model, result)


@pytest.mark.slow
def test_the_triton_kernels_on_padded_steps(interpreter, monkeypatch):
    def only_attention(support, target, args):
        return None if "options" in args else objection(support, target, args)

    name, objection = "unequal and shared", Support.objection
    monkeypatch.setattr(Support, "objection", only_attention)
    with deploy_cramped(name) as llm:
        runner = llm.engine.runner
        assert any("attention: triton" in note for note in llm.report["select_kernels"].notes)

        def run_padded(batch):
            prefills = any(work.end - work.start > 1 for work in batch)
            shape = StepShape(17, 2, 2, 1, padded=True) if prefills else StepShape(2, 2, 2, 0)
            return runner.run_eagerly(batch, shape)[: len(batch)]

        runner.run = run_padded
        (result,) = llm.generate(prompts(16), greedy(2, logprobs=3))
    assert_matches(exporter(name).model, result)


@pytest.mark.gpu
def test_bfloat16_in_a_pool_smaller_than_the_requests(backend):
    model = tiny_model("gemma3_text", hidden_size=256, head_dim=64, **MIXED)
    model = model.to("cuda", torch.bfloat16)
    settings = SMALL | {"kv_cache_config": {"tokens_per_block": 4, "max_tokens": 56}}
    with auto_deploy(model, attn_backend=backend, **settings) as llm:
        assert llm.engine.runner.graphs
        for cache in llm.engine.runner.caches:
            cache.fill_(torch.nan)
        assert_within_yardstick(llm, model, [prompts(70, 1, 21, 9)])


def test_more_requests_run_at_once_than_the_pool_could_hold_whole():
    with deploy_cramped("mixed", max_tokens=96) as llm:
        llm.generate(prompts(9, 10, 11), greedy(45))
        assert llm.stats.preemptions == 0


def test_a_prefix_is_reused_after_its_early_window_pages_are_gone():
    with deploy_cramped("mixed") as llm:
        llm.generate(prompts(70), greedy(2, n=3))
        assert llm.stats.reused_tokens == 2 * 68
        (result,) = llm.generate(prompts(70), greedy(3, logprobs=3))
        (early,) = llm.generate(prompts(70)[0][:18], greedy(3, logprobs=3))
    assert (result.num_cached_tokens, early.num_cached_tokens) == (68, 0)
    assert_matches(exporter("mixed").model, result)
    assert_matches(exporter("mixed").model, early)


def test_the_plan_gives_the_memory_and_the_longest_sequence(monkeypatch):
    with deploy_cramped("mixed") as llm:
        plan, caches = llm.memory, llm.engine.runner.caches
        assert sum(cache.nbytes for cache in set(caches)) == (plan.pages + 1) * plan.page
        assert "56 tokens in every layer, or one sequence of 112" in str(plan)
        (result,) = llm.generate(prompts(112), greedy(5))
        assert len(result.outputs[0].token_ids) == 1
        with pytest.raises(RequestError, match="holds 112"):
            llm.generate(prompts(113))
    available = plan.weights + plan.working + (plan.pages + 1) * plan.page
    monkeypatch.setattr("autodeploy.deploy.available_memory", lambda device: available)
    with pytest.raises(ConfigError, match="max_seq_len 112 would fit"):
        exporter("mixed").deploy(max_seq_len=256, kv_cache_config={"free_gpu_memory_fraction": 1})


@pytest.mark.parametrize(
    ("windowed", "full", "packed", "expected"),
    [
        (32, 0, 1, [32]),
        (12, 12, 1, [12, 12]),
        (29, 5, 1, [5] * 5 + [4, 5]),
        (52, 10, 1, [11] * 4 + [8, 10]),
        (25, 5, 2, [3] * 8 + [1, 5]),
        (1, 1, 2, []),
    ],
)
def test_layers_are_cut_into_tables_that_waste_little(windowed, full, packed, expected):
    groups = [BlockTable((0,) * windowed, 8), BlockTable((1,) * full, packed=packed)]
    assert [len(table.caches) for table in _cut(groups)] == expected


KINDS = [
    BlockTable(),
    *(BlockTable((), n) for n in (1, 5, 6, 8)),
    *(BlockTable((), None, n) for n in (6, 8)),
]


def test_under_random_traffic_each_query_finds_its_own_tokens():
    """A page is a list of the prefixes that were written to it, so a wrong page always shows."""
    base, preemptions, reused = Pipeline(Layers(SMALL)).config, 0, 0
    for seed in range(150):
        rng = random.Random(seed)
        tables, step_tokens = rng.choices(KINDS, k=rng.randint(1, 3)), rng.choice([1, 5, 16])
        pages = rng.randint(3, 12) * len(tables)
        config = base.model_copy(update={"max_num_tokens": step_tokens})
        scheduler, cache = Scheduler(config, pages, None, tables), {}
        room = 4 * most_blocks([table.span(step_tokens, 4) for table in tables], pages, 16)
        stem, arrivals = rng.choices(range(3), k=room), 10
        for _ in range(2000):
            if arrivals and rng.random() < 0.3:
                prompt = stem[: rng.randint(1, room)]
                length = rng.randint(len(prompt), room) + 1
                scheduler.add(Sequence(np.array(prompt), length, Sampling()))
                arrivals -= 1
            if scheduler.running and rng.random() < 0.02:
                scheduler.remove(rng.choice(list(scheduler.running)))
            batch = scheduler.schedule()
            for sequence, start, end, _, _ in batch:
                for index, table in enumerate(tables):
                    own = sequence.pages[index :: len(tables)]
                    assert sum(p != pages for p in own) <= (table.span(step_tokens, 4) or len(own))
                    first = start - start % table.chunk if table.chunk else 0
                    for at in range(
                        max(0, start - table.window + 1) if table.window else first, end
                    ):
                        place, entry = (own[at // 4], at % 4), (index, sequence.tokens[: at + 1])
                        if at >= start:
                            cache[place] = entry
                        assert place[0] != pages and cache[place] == entry, seed
            scheduler.publish(batch)
            for sequence in (work.sequence for work in batch if work.samples):
                sequence.tokens.append(rng.randrange(3))
                if sequence.length == sequence.max_length:
                    scheduler.remove(sequence)
            if not (arrivals or scheduler.running or scheduler.waiting):
                break
        assert not scheduler.waiting and scheduler.pool.free == pages, seed
        preemptions, reused = preemptions + scheduler.preemptions, reused + scheduler.reused_tokens
    assert preemptions > 50 and reused > 1000
