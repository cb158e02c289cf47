# Tiny configurations for tests/sweep.py: each model type's arguments to `AutoConfig.for_model`.
# Sparse indexers have many heads: with few, scores tie at zero and transformers differs from itself.

parts:
  - &tokens {vocab_size: 256, pad_token_id: 0, bos_token_id: 1, eos_token_id: 2}
  - &mha {<<: *tokens, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 4,
    num_attention_heads: 4, max_position_embeddings: 512}
  - &gqa {<<: *mha, num_key_value_heads: 2}
  - &gpt {n_embd: 64, n_layer: 4, n_head: 4, n_positions: 512}
  - &windows {sliding_window: 16, layer_types: [sliding_attention, full_attention,
    sliding_attention, full_attention]}
  - &latent {num_key_value_heads: 4, kv_lora_rank: 32, q_lora_rank: 48, qk_rope_head_dim: 8,
    qk_nope_head_dim: 16, v_head_dim: 16}
  - &grouped {num_experts_per_tok: 2, moe_intermediate_size: 32, n_routed_experts: 8,
    n_shared_experts: 1, n_group: 2, topk_group: 1}
  - &experts {num_experts_per_tok: 2, moe_intermediate_size: 32, num_experts: 8}
  - &mamba {mamba_n_heads: 8, mamba_d_head: 16, mamba_d_state: 16, mamba_chunk_size: 16}
  - &delta {linear_num_key_heads: 2, linear_num_value_heads: 4, linear_key_head_dim: 16,
    linear_value_head_dim: 16}
  - &mrope {rope_parameters: {rope_type: default, rope_theta: 10000.0, partial_rotary_factor: 0.5,
    mrope_section: [2, 1, 1], mrope_interleaved: true}}
  - &alternating {layer_types: [linear_attention, full_attention, linear_attention, full_attention]}

types:
  arcee: {<<: *gqa, head_dim: 16}
  aria_text: {<<: *gqa, moe_topk: 2, head_dim: 16, moe_num_experts: 8, moe_num_shared_experts: 1}
  axk1: {<<: [*mha, *latent, *grouped], first_k_dense_replace: 1}
  bamba: {<<: [*gqa, *mamba], attn_layer_indices: [1, 3]}
  biogpt: {<<: *mha}
  bitnet: {<<: *gqa}
  bloom: {<<: *tokens, hidden_size: 64, n_layer: 4, n_head: 4}
  codegen: {<<: *gpt, vocab_size: 256, n_ctx: 512, rotary_dim: 8, bos_token_id: 1, eos_token_id: 2}
  cohere: {<<: *gqa}
  cohere2: {<<: [*gqa, *windows]}
  cohere_compass_text: {<<: [*gqa, *windows],
    rope_parameters: {sliding_attention: {rope_type: default, rope_theta: 10000.0,
    mrope_section: [3, 3, 2]}, full_attention: {rope_type: default, rope_theta: 10000.0,
    mrope_section: [3, 3, 2]}}}
  cpmant: {vocab_size: 256, hidden_size: 64, dim_ff: 128, num_hidden_layers: 4,
    num_attention_heads: 4, dim_head: 16, prompt_types: 4, prompt_length: 4, segment_types: 4}
  ctrl: {<<: [*tokens, *gpt], dff: 128}
  dbrx: {<<: *tokens, d_model: 64, n_layers: 4, n_heads: 4, max_seq_len: 512,
    attn_config: {kv_n_heads: 2, rope_theta: 10000.0, clip_qkv: 8.0}, ffn_config: {hidden_size: 64,
    ffn_hidden_size: 64, moe_num_experts: 8, moe_top_k: 2}}
  deepseek_v2: {<<: [*mha, *latent, *grouped], first_k_dense_replace: 1}
  deepseek_v3: {<<: [*mha, *latent, *grouped], first_k_dense_replace: 1}
  deepseek_v32: {<<: [*mha, *latent, *grouped], first_k_dense_replace: 1, index_topk: 16,
    index_head_dim: 16, index_n_heads: 32}
  deepseek_v4: {<<: *tokens, hidden_size: 64, num_hidden_layers: 4, num_attention_heads: 4,
    num_key_value_heads: 1, num_experts_per_tok: 2, head_dim: 32, max_position_embeddings: 512,
    moe_intermediate_size: 32, n_routed_experts: 8, q_lora_rank: 48, o_lora_rank: 16,
    n_shared_experts: 1, o_groups: 2, hc_sinkhorn_iters: 2, sliding_window: 16, index_topk: 4,
    index_head_dim: 16, index_n_heads: 2, qk_rope_head_dim: 8, layer_types: [sliding_attention,
    compressed_sparse_attention, heavily_compressed_attention, compressed_sparse_attention],
    mlp_layer_types: [hash_moe, moe, moe, moe], compress_rates: {compressed_sparse_attention: 4,
    heavily_compressed_attention: 8}}
  diffllama: {<<: *gqa, head_dim: 16}
  doge: {<<: *gqa, num_experts_per_tok: 2, num_experts: 16, sliding_window: 16,
    keep_window_size: 16}
  ernie4_5: {<<: *gqa, head_dim: 16}
  exaone_moe: {<<: [*gqa, *windows, *experts], num_shared_experts: 1, first_k_dense_replace: 1,
    topk_group: 1, n_group: 2, sliding_window_pattern: 2}
  falcon: {<<: *tokens, hidden_size: 64, ffn_hidden_size: 128, num_hidden_layers: 4,
    num_attention_heads: 4, max_position_embeddings: 512, new_decoder_architecture: true,
    num_kv_heads: 2}
  falcon_h1: {<<: [*gqa, *mamba], mamba_d_ssm: 128}
  falcon_mamba: {<<: *tokens, hidden_size: 64, num_hidden_layers: 4, time_step_rank: 8,
    state_size: 16}
  fuyu: {<<: *mha, image_token_id: 252, text_config: {<<: *mha, model_type: persimmon}}
  gemma: {<<: *gqa, head_dim: 16}
  gemma2: {<<: *gqa, head_dim: 16, query_pre_attn_scalar: 16, sliding_window: 16}
  gemma3: {boi_token_index: 255, eoi_token_index: 254, image_token_index: 253,
    text_config: {<<: [*gqa, *windows], head_dim: 16, query_pre_attn_scalar: 16,
    model_type: gemma3_text}, vision_config: {hidden_size: 32, intermediate_size: 32,
    num_hidden_layers: 1, num_attention_heads: 2}}
  gemma3_text: {<<: [*gqa, *windows], head_dim: 16, query_pre_attn_scalar: 16}
  gemma3n_text: {<<: [*gqa, *windows], vocab_size_per_layer_input: 256, head_dim: 16,
    laurel_rank: 8, hidden_size_per_layer_input: 16, num_kv_shared_layers: 2,
    activation_sparsity_pattern: [0.95, 0.95, 0.0, 0.0]}
  gemma4: {boi_token_id: 255, eoi_token_id: 254, image_token_id: 253, video_token_id: 252,
    boa_token_id: 251, eoa_token_index: 250, audio_token_id: 249,
    text_config: {<<: [*gqa, *windows], vocab_size_per_layer_input: 256, top_k_experts: 2,
    head_dim: 16, moe_intermediate_size: 32, num_experts: 8, hidden_size_per_layer_input: 16,
    num_kv_shared_layers: 2, global_head_dim: 32, enable_moe_block: true, model_type: gemma4_text}}
  gemma4_text: {<<: [*gqa, *windows], vocab_size_per_layer_input: 256, top_k_experts: 2,
    head_dim: 16, moe_intermediate_size: 32, num_experts: 8, hidden_size_per_layer_input: 16,
    num_kv_shared_layers: 2, global_head_dim: 32, enable_moe_block: true}
  gemma4_unified: {boi_token_id: 255, eoi_token_id: 254, image_token_id: 253, video_token_id: 252,
    boa_token_id: 251, eoa_token_index: 250, audio_token_id: 249,
    text_config: {<<: [*gqa, *windows], head_dim: 16, num_kv_shared_layers: 2, global_head_dim: 32,
    model_type: gemma4_unified_text}}
  gemma4_unified_text: {<<: [*gqa, *windows], head_dim: 16, num_kv_shared_layers: 2,
    global_head_dim: 32}
  git: {<<: *mha, vision_config: {hidden_size: 16, intermediate_size: 16, num_hidden_layers: 1,
    num_attention_heads: 2, image_size: 32}}
  glm: {<<: *gqa, head_dim: 16}
  glm4: {<<: *gqa, head_dim: 16}
  glm4_moe: {<<: [*gqa, *grouped], first_k_dense_replace: 1}
  glm4_moe_lite: {<<: [*mha, *latent, *grouped]}
  glm_moe_dsa: {<<: [*mha, *latent, *grouped], first_k_dense_replace: 1, index_topk: 16,
    index_head_dim: 16, index_n_heads: 32}
  got_ocr2: {image_token_index: 255, text_config: {<<: *gqa, max_window_layers: 2,
    sliding_window: 16, use_sliding_window: true, model_type: qwen2},
    vision_config: {hidden_size: 32, num_hidden_layers: 1, num_attention_heads: 2}}
  gpt-sw3: {<<: [*tokens, *gpt]}
  gpt2: {<<: [*tokens, *gpt]}
  gpt_bigcode: {<<: [*tokens, *gpt]}
  gpt_neo: {<<: *tokens, hidden_size: 64, intermediate_size: 128, num_layers: 4, num_heads: 4,
    max_position_embeddings: 512, window_size: 16, attention_types: [[[global, local], 2]]}
  gpt_neox: {<<: *mha}
  gpt_neox_japanese: {<<: *tokens, hidden_size: 64, num_hidden_layers: 4, num_attention_heads: 4,
    max_position_embeddings: 512}
  gpt_oss: {<<: *gqa, num_experts_per_tok: 2, head_dim: 16, num_local_experts: 8,
    sliding_window: 16}
  gptj: {<<: [*tokens, *gpt], rotary_dim: 8}
  granite: {<<: *gqa}
  granitemoe: {<<: *gqa, num_experts_per_tok: 2, num_local_experts: 8}
  granitemoe_swa: {<<: [*gqa, *windows], num_experts_per_tok: 2, shared_intermediate_size: 32,
    num_local_experts: 8}
  granitemoehybrid: {<<: [*gqa, *mamba, *alternating], num_experts_per_tok: 2,
    shared_intermediate_size: 32, num_local_experts: 8}
  granitemoeshared: {<<: *gqa, num_experts_per_tok: 2, shared_intermediate_size: 32,
    num_local_experts: 8}
  hrm_text: {<<: *tokens, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2,
    num_attention_heads: 4, head_dim: 16, max_position_embeddings: 512, H_cycles: 2, L_cycles: 1}
  hunyuan_v1_dense: {<<: *gqa, head_dim: 16}
  hy_v3: {<<: [*gqa, *experts], head_dim: 16, num_shared_experts: 1}
  hy_v4: {<<: [*mha, *latent, *grouped], index_topk: 16, index_head_dim: 16, index_n_heads: 32}
  hyperclovax: {<<: *gqa, head_dim: 16}
  inkling_text: {<<: *gqa, swa_num_attention_heads: 4, swa_num_key_value_heads: 2,
    num_experts_per_tok: 2, head_dim: 16, swa_head_dim: 16, moe_intermediate_size: 32,
    n_routed_experts: 8, n_shared_experts: 1, sliding_window_size: 16, layer_types: [hybrid_sliding,
    hybrid, hybrid_sliding, hybrid], rel_extent: 32, d_rel: 4}
  jais2: {<<: *gqa, head_dim: 16}
  jamba: {<<: *gqa, num_experts_per_tok: 2, num_experts: 8, attn_layer_period: 2,
    attn_layer_offset: 1, mamba_dt_rank: 8, mamba_d_state: 16}
  jetmoe: {<<: *tokens, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 4,
    num_key_value_heads: 2, num_experts_per_tok: 2, kv_channels: 16, max_position_embeddings: 512,
    num_local_experts: 8}
  kimi_linear: {<<: [*mha, *alternating], num_key_value_heads: 4, num_experts_per_tok: 2,
    moe_intermediate_size: 32, kv_lora_rank: 32, num_local_experts: 8, qk_rope_head_dim: 8,
    q_lora_rank: null, qk_nope_head_dim: 16, v_head_dim: 16, n_shared_experts: 1, topk_group: 1,
    n_group: 2, linear_num_heads: 4, linear_head_dim: 16}
  laguna: {<<: [*gqa, *windows, *experts], head_dim: 16, shared_expert_intermediate_size: 32,
    num_attention_heads_per_layer: [6, 4, 6, 4]}
  lfm2: {<<: *gqa, layer_types: [conv, full_attention, conv, full_attention], block_multiple_of: 16}
  llama: {<<: *gqa, head_dim: 16}
  llama4: {boi_token_index: 255, eoi_token_index: 254, image_token_index: 253,
    text_config: {<<: *gqa, intermediate_size_mlp: 128, num_experts_per_tok: 1, head_dim: 16,
    num_local_experts: 8, no_rope_layer_interval: 2, attention_chunk_size: 16, floor_scale: 8,
    model_type: llama4_text}, vision_config: {hidden_size: 32, intermediate_size: 32,
    num_hidden_layers: 1, num_attention_heads: 2}}
  llama4_text: {<<: *gqa, intermediate_size_mlp: 128, num_experts_per_tok: 1, head_dim: 16,
    num_local_experts: 8, no_rope_layer_interval: 2, attention_chunk_size: 16, floor_scale: 8}
  longcat_flash: {<<: [*tokens, *latent], hidden_size: 64, ffn_hidden_size: 128,
    num_hidden_layers: 4, num_layers: 2, num_attention_heads: 4, moe_topk: 2,
    max_position_embeddings: 512, expert_ffn_hidden_size: 32, n_routed_experts: 8,
    zero_expert_num: 4, head_dim: 8}
  mamba: {<<: *tokens, hidden_size: 64, num_hidden_layers: 4, time_step_rank: 8, state_size: 16}
  mamba2: {<<: *tokens, hidden_size: 64, num_hidden_layers: 4, num_heads: 8, head_dim: 16,
    time_step_rank: 8, state_size: 16, chunk_size: 16, n_groups: 2}
  mimo_v2_flash: {<<: *gqa, num_experts_per_tok: 2, head_dim: 24, moe_intermediate_size: 32,
    n_routed_experts: 8, v_head_dim: 16, topk_group: 1, n_group: 2, sliding_window: 16}
  minimax: {<<: *gqa, num_experts_per_tok: 2, head_dim: 16, num_local_experts: 8, block_size: 16}
  minimax_m2: {<<: *gqa, num_experts_per_tok: 2, head_dim: 16, num_local_experts: 8}
  minimax_m3_vl_text: {<<: *gqa, dense_intermediate_size: 128, num_experts_per_tok: 2, head_dim: 16,
    shared_intermediate_size: 32, num_local_experts: 8, rotary_dim: 8, index_head_dim: 16,
    index_n_heads: 2, layer_types: [full_attention, minimax_m3_sparse, full_attention,
    minimax_m3_sparse], index_block_size: 4, index_topk_blocks: 2}
  ministral: {<<: [*gqa, *windows], head_dim: 16}
  ministral3: {<<: *gqa, head_dim: 16, sliding_window: null, rope_parameters: {rope_type: yarn,
    rope_theta: 1000000.0, factor: 16.0, original_max_position_embeddings: 32, beta_fast: 32.0,
    beta_slow: 1.0, mscale: 1.0, mscale_all_dim: 1.0, llama_4_scaling_beta: 0.1}}
  mistral: {<<: *gqa, head_dim: 16, sliding_window: 16}
  mixtral: {<<: *gqa, num_experts_per_tok: 2, head_dim: 16, num_local_experts: 8,
    sliding_window: 16}
  modernbert-decoder: {<<: *mha, cls_token_id: 3, sep_token_id: 4, local_attention: 32,
    global_attn_every_n_layers: 2}
  moshi: {<<: *tokens, hidden_size: 64, ffn_dim: 128, num_hidden_layers: 4, num_attention_heads: 4,
    num_key_value_heads: 2, head_dim: 16, max_position_embeddings: 512, sliding_window: 16}
  mpt: {<<: *tokens, d_model: 64, n_layers: 4, n_heads: 4, max_seq_len: 512}
  nemotron: {<<: *gqa, head_dim: 16}
  nemotron_h: {<<: [*tokens, *grouped], hidden_size: 64, intermediate_size: 128,
    num_attention_heads: 4, num_key_value_heads: 2, head_dim: 16, max_position_embeddings: 512,
    moe_shared_expert_intermediate_size: 32, sliding_window: null, mamba_num_heads: 8,
    mamba_head_dim: 16, ssm_state_size: 16, chunk_size: 16, n_groups: 2}
  olmo: {<<: *gqa}
  olmo2: {<<: *gqa}
  olmoe: {<<: *gqa, num_experts_per_tok: 2, num_experts: 8}
  openai-gpt: {<<: [*tokens, *gpt]}
  opt: {<<: *tokens, hidden_size: 64, word_embed_proj_dim: 64, ffn_dim: 128, num_hidden_layers: 4,
    num_attention_heads: 4, max_position_embeddings: 512}
  phi: {<<: *gqa}
  phi3: {<<: *gqa, original_max_position_embeddings: 512, sliding_window: 16}
  phi4_multimodal: {<<: *gqa, original_max_position_embeddings: 512, sliding_window: 16,
    vision_config: {hidden_size: 16, intermediate_size: 16, num_hidden_layers: 1,
    num_attention_heads: 2, image_size: 28, crop_size: 28}, audio_config: {hidden_size: 16,
    intermediate_size: 16, num_blocks: 1, num_attention_heads: 2, ext_pw_out_channel: 16,
    depthwise_separable_out_channel: 16, nemo_conv_channels: 16}}
  phimoe: {<<: *gqa, num_experts_per_tok: 2, num_local_experts: 8, sliding_window: 16}
  qwen2: {<<: *gqa, max_window_layers: 2, sliding_window: 16, use_sliding_window: true}
  qwen2_moe: {<<: [*gqa, *experts], max_window_layers: 2, shared_expert_intermediate_size: 32,
    sliding_window: 16, use_sliding_window: true}
  qwen3: {<<: *gqa, max_window_layers: 2, head_dim: 16, sliding_window: 16,
    use_sliding_window: true}
  qwen3_5: {image_token_id: 255, video_token_id: 254, vision_start_token_id: 253,
    vision_end_token_id: 252, vision_config: {hidden_size: 32, intermediate_size: 32, depth: 1,
    num_heads: 2, out_hidden_size: 64}, text_config: {<<: [*gqa, *delta, *mrope, *alternating],
    head_dim: 16, model_type: qwen3_5_text}}
  qwen3_5_moe: {image_token_id: 255, video_token_id: 254, vision_start_token_id: 253,
    vision_end_token_id: 252, vision_config: {hidden_size: 32, intermediate_size: 32, depth: 1,
    num_heads: 2, out_hidden_size: 64},
    text_config: {<<: [*tokens, *experts, *delta, *mrope, *alternating], hidden_size: 64,
    num_hidden_layers: 4, num_attention_heads: 4, num_key_value_heads: 2, head_dim: 16,
    max_position_embeddings: 512, shared_expert_intermediate_size: 32,
    model_type: qwen3_5_moe_text}}
  qwen3_5_moe_text: {<<: [*tokens, *experts, *delta, *mrope, *alternating], hidden_size: 64,
    num_hidden_layers: 4, num_attention_heads: 4, num_key_value_heads: 2, head_dim: 16,
    max_position_embeddings: 512, shared_expert_intermediate_size: 32}
  qwen3_5_text: {<<: [*gqa, *delta, *mrope, *alternating], head_dim: 16}
  qwen3_moe: {<<: [*gqa, *experts], sliding_window: null}
  qwen3_next: {<<: [*gqa, *experts, *delta, *alternating], head_dim: 16,
    shared_expert_intermediate_size: 32}
  qwen4_exp: {image_token_id: 255, video_token_id: 254, vision_start_token_id: 253,
    vision_end_token_id: 252, vision_config: {hidden_size: 32, intermediate_size: 32, depth: 1,
    num_heads: 2, out_hidden_size: 64}, text_config: {<<: [*tokens, *experts, *delta, *mrope],
    hidden_size: 64, num_hidden_layers: 4, num_attention_heads: 4, num_key_value_heads: 2,
    head_dim: 16, max_position_embeddings: 512, shared_expert_intermediate_size: 32, hc_lowrank: 8,
    layer_types: [linear_attention, qwen_sparse_attention, linear_attention, qwen_sparse_attention],
    ple_layer_ids: [1], ple_embed_dim: 32, heads_per_ngram: 2, ngram_vocab_size_base: 500,
    split_ngram_parts: 4, indexer_head_dim: 16, indexer_n_heads: 32, indexer_kv_heads: 1,
    indexer_budget: 16, indexer_compress_ratio: 4, model_type: qwen4_exp_text}}
  qwen4_exp_text: {<<: [*tokens, *experts, *delta, *mrope], hidden_size: 64, num_hidden_layers: 4,
    num_attention_heads: 4, num_key_value_heads: 2, head_dim: 16, max_position_embeddings: 512,
    shared_expert_intermediate_size: 32, hc_lowrank: 8, layer_types: [linear_attention,
    qwen_sparse_attention, linear_attention, qwen_sparse_attention], ple_layer_ids: [1],
    ple_embed_dim: 32, heads_per_ngram: 2, ngram_vocab_size_base: 500, split_ngram_parts: 4,
    indexer_head_dim: 16, indexer_n_heads: 32, indexer_kv_heads: 1, indexer_budget: 16,
    indexer_compress_ratio: 4}
  recurrent_gemma: {<<: *tokens, hidden_size: 64, lru_width: 64, intermediate_size: 128,
    num_hidden_layers: 4, num_attention_heads: 4, num_key_value_heads: 2, attention_window_size: 16}
  rwkv: {vocab_size: 256, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 4,
    context_length: 512, bos_token_id: 1, eos_token_id: 2, attention_hidden_size: 64}
  smollm3: {<<: *gqa, no_rope_layer_interval: 2, sliding_window: 16, use_sliding_window: true}
  solar_open: {<<: [*tokens, *grouped], hidden_size: 64, num_hidden_layers: 4,
    num_attention_heads: 4, num_key_value_heads: 2, head_dim: 16, max_position_embeddings: 512}
  stablelm: {<<: *gqa}
  starcoder2: {<<: *gqa, sliding_window: 16}
  xglm: {<<: *tokens, d_model: 64, ffn_dim: 128, num_layers: 4, attention_heads: 4,
    max_position_embeddings: 512}
  xlstm: {<<: *tokens, hidden_size: 128, embedding_dim: 128, num_hidden_layers: 4, num_blocks: 4,
    num_heads: 4, chunk_size: 16}
  youtu: {<<: [*mha, *latent]}
  zamba: {<<: *tokens, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 6,
    num_attention_heads: 4, num_key_value_heads: 2, max_position_embeddings: 512,
    attn_layer_period: 2, attn_layer_offset: 1, mamba_dt_rank: 8, mamba_d_state: 16}
  zamba2: {<<: *gqa, adapter_rank: 8, mamba_d_state: 16, chunk_size: 16,
    layers_block_type: [linear_attention, hybrid, linear_attention, hybrid]}
