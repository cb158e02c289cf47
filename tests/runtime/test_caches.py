import pytest
import torch

from autodeploy import ConfigError, RequestError, SamplingParams, build_graph
from autodeploy.custom_ops.step import StepShape
from autodeploy.runtime.memory import CPU_CACHE_BYTES
from tests.models import (
    Exporter,
    assert_matches,
    assert_serves,
    exported,
    greedy,
    random_prompts,
    tiny_model,
)


def test_warming_up_writes_only_the_scratch_page(monkeypatch):
    monkeypatch.setattr("torch.cuda.graph_pool_handle", lambda: None)
    with exported().deploy(kv_cache_config={"max_tokens": 12}) as llm:
        (cache, _) = llm.engine.runner.caches
        cache.fill_(torch.nan)
        llm.engine.runner.warm_up()
        assert cache[:-1].isnan().all() and cache[-1].isfinite().all()


def test_unused_cache_slots_may_hold_nan():
    with exported("gemma2").deploy() as llm:
        for cache in llm.engine.runner.caches:
            cache.fill_(torch.nan)
        assert_serves(llm, exported("gemma2").model)


def test_padding_changes_no_result_and_no_other_page():
    pool_settings = {"max_tokens": 40, "enable_block_reuse": False}
    with exported().deploy(kv_cache_config=pool_settings) as llm:
        runner, pool = llm.engine.runner, llm.engine.scheduler.pool
        pages = [pool.allocate() for _ in range(10)]
        pool.release([pages[index] for index in (9, 7, 5, 4, 2, 0)])  # the others stay taken
        for cache in runner.caches:
            cache.fill_(torch.nan)

        def run_padded(batch):
            prefills = any(work.end - work.start > 1 for work in batch)
            shape = StepShape(16, 4, 4, 4) if prefills else StepShape(4, 4, 4, 0)
            return runner.run_eagerly(batch, shape)[: len(batch)]

        runner.run = run_padded
        for result in llm.generate(random_prompts(2, 3, 2), greedy(6, logprobs=3)):
            assert_matches(exported().model, result)
        for cache in runner.caches:
            touched = (~cache[:10].isnan()).flatten(1).any(1)
            assert touched.nonzero()[:, 0].tolist() == [0, 2, 4, 5, 7, 9]


@pytest.mark.parametrize("reuse", [True, False])
def test_prefix_reuse_with_a_window_in_a_pool_that_evicts(reuse):
    cache = {"max_tokens": 48, "enable_block_reuse": reuse}
    with exported("mistral").deploy(kv_cache_config=cache) as llm:
        hits = []
        for seed in range(4):
            (result,) = llm.generate(random_prompts(30), greedy(logprobs=3))
            assert_matches(exported("mistral").model, result)
            hits.append(result.num_cached_tokens)
            llm.generate(random_prompts(22, seed=seed + 1), greedy())  # evicts the prompt's start
    assert hits == ([0, 28, 28, 28] if reuse else [0] * 4)


def test_a_page_is_reused_only_after_the_same_prefix():
    a, b, c = random_prompts(4, 4, 4)
    with exported().deploy() as llm:
        llm.generate([[*a, *b, 5], [*c, 5]], greedy())
        (result,) = llm.generate([*c, *b, 5], greedy(logprobs=3))
    assert result.num_cached_tokens == 4
    assert_matches(exported().model, result)


def test_the_completions_of_one_prompt_prefill_it_once():
    with exported().deploy(max_num_tokens=256) as llm:
        llm.generate(random_prompts(41), greedy(2, n=4))
        assert llm.stats.reused_tokens == 3 * 40


def test_decodes_that_share_a_long_prefix_are_gathered_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr("autodeploy.custom_ops.backends.torch_backend.GROUP_KEYS", 128)
    gathered, embedding = [], torch.nn.functional.embedding

    def gather_and_record(rows, table):
        gathered.append(rows.shape)
        return embedding(rows, table)

    with exported().deploy() as llm:
        monkeypatch.setattr("torch.nn.functional.embedding", gather_and_record)
        (result,) = llm.generate(random_prompts(41), greedy(3, n=4))
    assert max(shape[0] for shape in gathered) == 2
    assert len({tuple(output.token_ids) for output in result.outputs}) == 1


def test_prompt_logprobs_are_whole_when_the_prompt_is_cached():
    with exported().deploy() as llm:
        for _ in range(2):
            (result,) = llm.generate(random_prompts(33), greedy(1, logprobs=1, prompt_logprobs=1))
            assert len(result.prompt_logprobs + result.outputs[0].logprobs) == 34
            assert result.prompt_logprobs[0] is None
            assert_matches(exported().model, result)


def test_prompt_logprobs_take_a_bounded_number_of_rows():
    model = tiny_model(max_position_embeddings=1024, num_hidden_layers=1)
    with Exporter(model).deploy(max_num_tokens=2048) as llm:
        rows, run = [], llm.engine.runner.run
        llm.engine.runner.run = lambda batch: (logits := run(batch), rows.append(len(logits)))[0]
        for result in llm.generate(
            random_prompts(700, 300), greedy(1, logprobs=0, prompt_logprobs=0)
        ):
            assert_matches(model, result)
    assert max(rows) <= 256 + 2


def test_a_prompt_larger_than_the_pool_is_refused_and_the_next_is_served():
    with exported().deploy(kv_cache_config={"max_tokens": 32}) as llm:
        with pytest.raises(RequestError, match=r"has 33 tokens.*holds 32"):
            llm.generate(random_prompts(33))
        (result,) = llm.generate(random_prompts(30), greedy(50, logprobs=1))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (3, "length")
    assert_matches(exported().model, result)


def test_too_little_memory_is_an_error_that_gives_a_length_that_fits(monkeypatch):
    with exported().deploy() as llm:
        plan = llm.memory
    available = plan.weights + plan.working + 20 * plan.page
    monkeypatch.setattr("autodeploy.deploy.available_memory", lambda device: available)
    with pytest.raises(ConfigError, match=r"weights .* working memory .*max_seq_len 68 would fit"):
        exported().deploy(max_seq_len=256)
    with exported().deploy() as llm:  # with no limit set, the pool is the limit
        assert llm.memory.tokens == 68
    available = plan.weights
    with pytest.raises(ConfigError, match="no length would fit"):
        exported().deploy()


def test_the_pool_is_modest_on_a_cpu():
    with Exporter(tiny_model(max_position_embeddings=2**16)).deploy(max_batch_size=1024) as llm:
        assert 0 < llm.memory.pages * llm.memory.page <= CPU_CACHE_BYTES


def test_an_overflow_in_float16_fails_only_its_own_request():
    model = tiny_model("gemma3_text", tie_word_embeddings=False)
    model.model.embed_tokens.weight[9] = 20000  # scaled by 8 into the residual stream
    good, bad = [5, 6, 7, 8, 3], [5, 6, 7, 8, 9]
    with Exporter(model, torch.float16).deploy() as llm:
        with pytest.raises(RequestError, match="not finite") as failure:
            llm.generate([bad, good], greedy(2))
        (alone,) = llm.generate(good, greedy(2))
        assert [r.outputs[0].finish_reason for r in failure.value.results] == [None, "length"]
        assert failure.value.results[1].outputs == alone.outputs
        assert llm.stats.free_pages == llm.stats.total_pages
        with pytest.raises(RequestError, match="not finite"):
            list(llm.stream(bad, SamplingParams(temperature=1, top_p=0.5)))


def test_auto_never_picks_float16():
    model = tiny_model("gemma3_text", num_hidden_layers=2).half()
    for settings, dtype in (
        ({"capability": (9, 0)}, torch.bfloat16),
        ({"device": "cpu"}, torch.float32),
    ):
        graph, _ = build_graph(model, attn_backend="torch", **settings)
        assert graph.meta["attention_sites"][0].dtype == dtype
