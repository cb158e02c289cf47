"""The shape of the settings. Their defaults are in `default.yaml`, and only there."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    return value


def _dtype_name(value: object) -> str:
    name = str(value).removeprefix("torch.")
    return "fp8" if name in ("float8_e4m3fn", "fp8_e4m3") else name


def _switch_or_folder(value: object) -> object:
    if value is None:
        return False
    if not isinstance(value, bool | str | os.PathLike) or value == "":
        raise ValueError("input should be true, false or a folder")
    return value


Count = Annotated[int, BeforeValidator(_reject_bool), Field(gt=0)]
# AutoDeploy writes 0 or null for one process.
WorldSize = Annotated[
    Count, Field(le=256), BeforeValidator(lambda value: 1 if value in (0, None) else value)
]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), BeforeValidator(str)]
Dtype = Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_dtype_name)]
CacheDtype = Annotated[
    Literal["auto", "fp8", "float32", "bfloat16", "float16"], BeforeValidator(_dtype_name)
]
AttentionBackend = Annotated[
    Literal["auto", "torch", "triton", "flashinfer"],
    BeforeValidator(lambda value: "triton" if value == "trtllm" else value),
]


class Section(BaseModel):
    """A group of settings in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class KVCacheConfig(Section):
    dtype: CacheDtype
    tokens_per_block: Annotated[Count, Field(le=4096)]
    max_tokens: Count | None
    free_gpu_memory_fraction: Annotated[float, BeforeValidator(_reject_bool), Field(gt=0, le=1)]
    enable_block_reuse: bool


class CudaGraphConfig(Section):
    batch_sizes: list[Count]
    token_counts: list[Count]


class Config(Section):
    device: Device
    world_size: WorldSize
    dtype: Dtype
    quantization: Literal["fp8", "nvfp4"] | None
    host_embeddings: list[str]
    attn_backend: AttentionBackend
    compile_backend: Literal["torch-simple", "torch-cudagraph", "torch-compile", "torch-opt"]
    max_seq_len: Annotated[Count, Field(ge=2)] | None
    max_batch_size: Annotated[Count, Field(le=4096)]
    max_num_tokens: Count
    enable_chunked_prefill: bool
    kv_cache_config: KVCacheConfig
    cuda_graph_config: CudaGraphConfig
    model_kwargs: dict[str, Any]
    tokenizer_kwargs: dict[str, Any]
    trust_remote_code: bool
    skip_loading_weights: bool
    plugins: list[Path]
    dump_dir: Path | None
    graph_cache: Annotated[bool | Path, BeforeValidator(_switch_or_folder)]
    transforms: dict[str, Any]  # each pass validates its own options
