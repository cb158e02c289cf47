import re

import pytest

from autodeploy import ConfigError
from autodeploy.config import Layers
from autodeploy.config.compatibility import TABLE
from autodeploy.transforms import Pipeline

THEIRS = """
runtime: trtllm
model_factory: AutoModelForCausalLM
world_size: 1
attn_backend: trtllm
compile_backend: torch-opt
max_seq_len: 512
free_mem_ratio: 0.7
attn_page_size: 64
cuda_graph_batch_sizes: [1, 3]
kv_cache_config: {enable_block_reuse: false}
model_kwargs: {torch_dtype: float16, num_hidden_layers: 2}
transforms:
  fuse_gemms: {stage: post_load_fusion, enabled: false, run_shape_prop: true}
  multi_stream_moe: {stage: compile, enabled: true}
"""
SHARED_PASSES = """
match_rmsnorm_pattern match_rope_pattern match_eager_attention match_swiglu_pattern
match_nvfp4_swiglu_pattern match_moe_pattern detect_sharding load_weights fuse_gemms
fuse_add_rms_norm fuse_swiglu fuse_nvfp4_swiglu fuse_moe gather_logits_before_lm_head
insert_cached_attention insert_cached_mla_attention insert_cached_ssm_attention
insert_cached_causal_conv multi_stream_moe multi_stream_mla_attn compile_model
"""


@pytest.fixture
def load(tmp_path):
    def load(text, **keywords):
        (tmp_path / "theirs.yaml").write_text(text)
        return Pipeline(Layers(tmp_path / "theirs.yaml", keywords))

    return load


def test_a_file_loads_as_it_is_and_silently(load, caplog):
    pipeline = load(THEIRS)
    config, cache = pipeline.config, pipeline.config.kv_cache_config
    assert (cache.free_gpu_memory_fraction, cache.tokens_per_block) == (0.7, 64)
    assert (config.cuda_graph_config.batch_sizes, cache.enable_block_reuse) == ([1, 3], False)
    assert (config.attn_backend, config.compile_backend) == ("triton", "torch-opt")
    assert (config.dtype, config.model_kwargs) == ("float16", {"num_hidden_layers": 2})
    assert pipeline.enabled("multi_stream_moe") and not pipeline.enabled("fuse_gemms")
    assert pipeline.order == Pipeline(Layers()).order and not caplog.records


def test_their_passes_of_our_names_load(load):
    names = SHARED_PASSES.split()
    text = "".join(f"  {name}: {{stage: pattern_matcher, enabled: true}}\n" for name in names)
    assert load(f"transforms:\n{text}").enabled("multi_stream_mla_attn")


def test_options_of_passes_become_settings_and_later_layers_still_win(load, caplog):
    text = """transforms:
      resize_kv_cache: {stage: cache_init, free_mem_ratio: 0.5}
      insert_cached_attention: {backend: torch}
      compile_model: {backend: torch-simple, cuda_graph_batch_sizes: null}
    """
    config = load(text, attn_backend="triton").config
    assert config.kv_cache_config.free_gpu_memory_fraction == 0.5
    assert (config.attn_backend, config.compile_backend) == ("triton", "torch-simple")
    assert config.cuda_graph_config == Pipeline(Layers()).config.cuda_graph_config
    assert load("free_mem_ratio: 0.0").config.kv_cache_config.free_gpu_memory_fraction == 0.9
    assert not caplog.records


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("transforms: {fuse_rmsnorm: {backend: triton}}", "fuse_rmsnorm is ignored.*`fold_norm`"),
        ("transforms: {fuse_moe: {backend: trtllm}}", "backend is ignored.*`select_kernels`"),
        ("cuda_graph_config: {max_batch_size: 8}", "is ignored.*batch_sizes`"),
        ("attn_page_size: 8\nkv_cache_config: {tokens_per_block: 16}", "attn_page_size.*also"),
    ],
)
def test_what_has_no_meaning_gets_one_warning_that_says_what_does(load, caplog, text, message):
    load(text).overridden({"max_seq_len": 8})
    (warning,) = caplog.messages
    assert re.search(rf"theirs\.yaml: .*{message}", warning)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("speculative_config: {decoding_type: MTP}", "no speculative decoding"),
        ("args: {world_size: 1}", "top of the file"),
        ("model_factory: MyFactory", "AutoModelForCausalLM or .*, not 'MyFactory'"),
        ("transforms: {fuse_gemms: {stage: fuson}}", "post_load_fusion.*not 'fuson'"),
        ("transforms: {insert_cached_atention: {}}", "unknown pass.*'insert_cached_attention'"),
        ("attn_page_size: many", "tokens_per_block.*'many'"),
        ("attn_page_size: 8\nkv_cache_config: 3", "should be a mapping"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(load, text, message):
    with pytest.raises(ConfigError, match=rf"theirs\.yaml: .*{message}"):
        load(text)


def test_a_plugin_may_use_their_names(load, tmp_path, caplog):
    (tmp_path / "mine.py").write_text(
        "from autodeploy.transforms import PassOptions, Stage, register_pass\n"
        "class Options(PassOptions):\n"
        "    backend: int\n"
        "@register_pass(Stage.FUSION, Options)\n"
        "def fuse_rmsnorm(job): ...\n"
    )
    pipeline = load("plugins: [mine.py]\ntransforms: {fuse_rmsnorm: {backend: 3, stage: compile}}")
    assert pipeline.config.transforms["fuse_rmsnorm"] == {"backend": 3} and not caplog.records


def test_the_table_points_only_to_what_exists():
    pipeline = Pipeline(Layers())
    others = {"auto_deploy", "before", "after", "n"}
    for row in TABLE:
        names = [row.text] if row.effect == "renamed" else re.findall(r"`([\w.]+)`", row.text)
        for name in set(names) - others:
            assert pipeline.has(name.split(".")) or name in pipeline.passes, name
