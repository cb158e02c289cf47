"""Reading the YAML files of NVIDIA's AutoDeploy.

`TABLE` decides what becomes of each of its keys, and is the source of the page in docs/. A row
applies only to a key that autodeploy and the user's plugins do not have themselves.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from autodeploy.errors import ConfigError

logger = logging.getLogger("autodeploy")


class Row(NamedTuple):
    keys: str  # patterns with spaces between them; * stays within one level
    effect: Literal["renamed", "accepted", "ignored", "refused"]  # "ignored" logs a warning
    text: str  # our key if it is renamed, and otherwise what does its job
    values: tuple[object, ...] = ()  # if any are given, the others are refused


STAGES = (
    "factory", "export", "post_export", "pattern_matcher", "sharding", "weight_load",
    "post_load_fusion", "fusion", "cache_init", "visualize", "compile",
)  # fmt: skip
OUR_OPTIONS = {"before", "after", "expect_matches"}  # a pass that has one is not AutoDeploy's


def _passes(names: str) -> str:
    return " ".join(f"transforms.{name}" for name in names.split())


TABLE = (
    Row(
        "free_mem_ratio transforms.resize_kv_cache.free_mem_ratio",
        "renamed",
        "kv_cache_config.free_gpu_memory_fraction",
    ),
    Row("tensor_parallel_size", "renamed", "world_size"),
    Row("kv_cache_dtype", "renamed", "kv_cache_config.dtype"),
    Row("attn_page_size", "renamed", "kv_cache_config.tokens_per_block"),
    Row(
        "cuda_graph_batch_sizes transforms.compile_model.cuda_graph_batch_sizes",
        "renamed",
        "cuda_graph_config.batch_sizes",
    ),
    Row("transforms.insert_cached_attention.backend", "renamed", "attn_backend"),
    Row("transforms.compile_model.backend", "renamed", "compile_backend"),
    Row("model_kwargs.torch_dtype model_kwargs.dtype", "renamed", "dtype"),
    Row("backend", "accepted", "there is one engine", ("_autodeploy",)),
    Row("runtime", "accepted", "there is one engine", ("trtllm", "demollm")),
    Row(
        "model_factory",
        "accepted",
        "transformers builds the text decoder from the checkpoint's config",
        ("AutoModelForCausalLM", "AutoModelForImageTextToText"),
    ),
    Row("mode", "accepted", "the whole model is always exported", ("graph",)),
    Row("transforms.*.stage", "accepted", "`before` and `after` move a pass in its stage", STAGES),
    Row(
        _passes(
            "*.run_per_gm *.run_graph_cleanup *.run_shape_prop *.requires_clean_graph "
            "*.requires_shape_prop *.expect_mem_change"
        ),
        "accepted",
        "the graph is cleaned and has its shapes after every pass",
    ),
    Row(
        "transforms.*.skip_on_error",
        "ignored",
        "a pass that fails stops the build, and `enabled: false` skips it",
    ),
    Row(
        "transforms.*.backend transforms.*.*_backend",
        "ignored",
        "`select_kernels` chooses kernels, and `attn_backend` those of attention",
    ),
    Row(
        "transforms.*.cache_config",
        "ignored",
        "`kv_cache_config` describes the cache",
    ),
    Row(
        "kv_cache_config.enable_partial_reuse",
        "ignored",
        "`kv_cache_config.enable_block_reuse` shares whole pages",
    ),
    Row(
        "cuda_graph_config.max_batch_size cuda_graph_config.enable_padding",
        "ignored",
        "steps are padded to `cuda_graph_config.batch_sizes`, up to `max_batch_size`",
    ),
    Row(
        "transforms.compile_model.piecewise_*",
        "ignored",
        "`cuda_graph_config.token_counts` captures steps with prefills whole",
    ),
    Row(
        "checkpoint_device transforms.load_weights.checkpoint_device",
        "ignored",
        "`load_weights` copies each tensor from its file to the device",
    ),
    Row(
        "disable_overlap_scheduler",
        "ignored",
        "on a GPU the engine always prepares a step while the last one runs",
    ),
    Row(
        _passes(
            "build_model export_to_gm cleanup_* match_repeat_kv "
            "match_grouped_attention* match_attention_layout "
            "match_sdpa_to_torch_attention"
        ),
        "ignored",
        "export builds the model, finds its attention and cleans the graph",
    ),
    Row(
        _passes("eliminate_redundant_transposes match_rope_layout"),
        "ignored",
        "`simplify_layout` removes transposes",
    ),
    Row(
        _passes("optimize_rope fuse_rope_into_*"),
        "ignored",
        "`tabulate_positions`, `fold_rope` and `fold_mla_prologue` speed up RoPE",
    ),
    Row(
        _passes("detect_sharding.* *_sharding *sharding_* fuse_allreduce* fuse_collectives"),
        "ignored",
        "`detect_sharding` derives the plan from the graph, and adds the collectives",
    ),
    Row(
        _passes("quantize_*_* *_fp8* *_fp4* *_nvfp4* *_mxfp4*"),
        "ignored",
        "the checkpoint or `quantization` decides each weight's format, which every pass takes",
    ),
    Row(
        _passes("match_*_moe_pattern"),
        "ignored",
        "`match_moe_pattern` finds every kind of experts",
    ),
    Row(
        _passes("fuse_rmsnorm fuse_gated_rmsnorm"),
        "ignored",
        "`match_rmsnorm_pattern`, `fuse_add_rms_norm` and `fold_norm` fuse norms",
    ),
    Row(_passes("fuse_silu_mul"), "ignored", "`fuse_swiglu` fuses the gated activation"),
    Row(
        _passes("fuse_gemms_mixed_children multi_stream_gemm"),
        "ignored",
        "`fuse_gemms` merges linear layers that have one input",
    ),
    Row(
        _passes("insert_cached_*delta_rule fuse_mamba_a_log fuse_causal_conv_activation"),
        "ignored",
        "the passes of the cache_init stage give each stateful op its cache",
    ),
    Row(
        _passes("update_in_out_nodes initialize_cache resize_kv_cache move_*_to_device"),
        "ignored",
        "the engine owns the inputs and the cache, whose size `kv_cache_config` sets",
    ),
    Row(
        _passes("visualize_namespace"),
        "ignored",
        "`autodeploy explain --html` draws the graph, and `dump_dir` lists it",
    ),
    Row("model", "refused", "the model is the first argument of `auto_deploy` and of each command"),
    Row("tokenizer", "refused", "`auto_deploy(tokenizer=...)` takes another tokenizer"),
    Row("yaml_extra yaml_default", "refused", "`--config` may be given several times"),
    Row("args", "refused", "the settings under it go at the top of the file"),
    Row("speculative_config", "refused", "there is no speculative decoding"),
    Row("max_beam_width", "accepted", "there is no beam search; `n` samples several answers", (1,)),
)


def _find_row(path: Sequence[str]) -> Row | None:
    for row in TABLE:
        for pattern in row.keys.split():
            parts = pattern.split(".")
            if len(parts) == len(path) and all(map(fnmatchcase, path, parts)):
                return row
    return None


def translate(
    settings: Mapping[str, Any], origin: str, is_ours: Callable[[Sequence[str]], bool]
) -> dict[str, Any]:
    """`settings` in our own keys. What the table does not know stays, to be found unknown."""
    renamed: list[tuple[str, str, Any]] = []

    def visit(section: Mapping[str, Any], parents: tuple[str, ...]) -> dict[str, Any]:
        kept = {}
        for key, value in section.items():
            path, so_far = (*parents, str(key)), len(renamed)
            ours = is_ours(path)
            meant_for_us = isinstance(value, Mapping) and not OUR_OPTIONS.isdisjoint(value)
            row = None if ours or meant_for_us else _find_row(path)
            if isinstance(value, Mapping) and len(path) < 3 and (ours or row):
                value = visit(value, path)
            if row is None:
                kept[key] = value
            elif row.effect == "renamed":
                # AutoDeploy writes null or 0 for "choose for me".
                renamed.extend(
                    [(".".join(path), row.text, value)] if value not in (None, 0) else []
                )
            elif is_ours(parents) and len(renamed) == so_far:  # a section gets one message at most
                _judge(row, f"{origin}: {'.'.join(path)}", value)
        return kept

    result = visit(settings, ())
    for theirs, ours, value in renamed:
        parent, _, key = ours.rpartition(".")
        if parent and result.get(parent) is None:
            result[parent] = {}
        section = result[parent] if parent else result
        if isinstance(section, dict) and section.setdefault(key, value) != value:
            logger.warning("%s: %s is ignored: the file also sets %s", origin, theirs, ours)
    return result


def _judge(row: Row, where: str, value: object) -> None:
    if row.values and value not in (*row.values, None):
        allowed = " or ".join(map(str, row.values))
        raise ConfigError(f"{where}: it can be {allowed}, not {value!r}; {row.text}")
    if row.effect == "refused" and value is not None:
        raise ConfigError(f"{where}: this key of AutoDeploy has no meaning here; {row.text}")
    if row.effect == "ignored":
        logger.warning("%s is ignored: %s", where, row.text)
