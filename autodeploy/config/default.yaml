# Every setting with its default. docs/configuration.md describes them.

device: auto
world_size: 1
dtype: auto
quantization: null
host_embeddings: []
attn_backend: auto
compile_backend: torch-cudagraph

max_seq_len: null
max_batch_size: 256
max_num_tokens: 8192
enable_chunked_prefill: true

kv_cache_config:
  dtype: auto
  tokens_per_block: 32
  max_tokens: null
  free_gpu_memory_fraction: 0.9
  enable_block_reuse: true

cuda_graph_config:
  batch_sizes: [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256]
  token_counts: [16, 32, 64, 128, 256, 512]

model_kwargs: {}
tokenizer_kwargs: {}
trust_remote_code: false
skip_loading_weights: false
plugins: []
dump_dir: null
graph_cache: true

# The pipeline. Stages run in a fixed order, and a stage's passes in the order listed here.
transforms:
  # pattern_matcher
  quantize_weights: {}
  match_linear_pattern: {}
  match_rmsnorm_pattern: {}
  match_gated_rmsnorm_pattern: {}
  match_rope_pattern: {}
  match_gelu_pattern: {}
  match_swiglu_pattern: {}
  match_nvfp4_swiglu_pattern: {}
  match_moe_pattern: {}
  simplify_layout: {}
  match_eager_attention: {}
  # sharding
  detect_sharding: {}
  # cache_init
  insert_cached_mla_attention: {}
  insert_cached_attention: {}
  set_cache_dtype: {}
  insert_cached_sparse_attention: {}
  insert_cached_causal_conv: {}
  insert_cached_ssm_attention: {}
  insert_request_lengths: {}
  assign_block_tables: {}
  # fusion
  tabulate_positions: {}
  fold_mla_prologue: {}
  fuse_moe: {}
  fold_delta_gates: {}
  precompute_weights: {}
  multi_stream_moe: {enabled: false}
  multi_stream_mla_attn: {enabled: false}
  fuse_swiglu: {}
  fuse_nvfp4_swiglu: {}
  fuse_gemms: {}
  fold_activation: {}
  fold_shared_expert: {}
  fuse_add_rms_norm: {}
  fold_residual: {}
  fold_rope: {}
  fold_qk_norm: {}
  fold_norm: {}
  gather_logits_before_lm_head: {}
  keep_weights_quantized: {}
  offload_embeddings: {}
  select_kernels: {}
  schedule_streams: {}
  enable_dependent_launch: {}
  # weight_load
  load_weights: {}
  # compile
  compile_model: {}
