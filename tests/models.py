"""Tiny models, and transformers' answers for them."""

import copy
import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from autodeploy import SamplingParams
from autodeploy.checkpoint.source import open_checkpoint
from autodeploy.config import Layers
from autodeploy.custom_ops.registry import Target
from autodeploy.deploy import deploy
from autodeploy.export import export_model
from autodeploy.transforms import Pipeline

VOCAB = 272
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"moe_intermediate_size": 48, "num_experts_per_tok": 3}
LATENT = EXPERTS | {
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.8,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "head_dim": ...,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
PARTICULARS = {
    "qwen2": {"use_sliding_window": True, **WINDOWS},
    "mistral": {"sliding_window": 8},
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9, **WINDOWS},
    "gemma3_text": {"query_pre_attn_scalar": 9, **WINDOWS},
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 8},
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 6, "residual_multiplier": 0.5, "head_dim": ...},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 3, **WINDOWS},
    "qwen2_moe": {"num_experts": 8, "shared_expert_intermediate_size": 80, **EXPERTS},
    "qwen3_moe": {"num_experts": 16, "norm_topk_prob": True, **EXPERTS},
    "glm4_moe_lite": {**LATENT, "n_group": 1, "topk_group": 1, "v_head_dim": 24},
    "deepseek_v2": {**LATENT, "q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": {**LATENT, "rope_parameters": YARN},
}

LATENT_FAMILIES = ["glm4_moe_lite", "deepseek_v2", "deepseek_v3"]
MOE_FAMILIES = [*LATENT_FAMILIES, "qwen2_moe", "qwen3_moe", "mixtral", "gpt_oss", "granitemoe"]
STREAMS = {"multi_stream_moe": {"enabled": True}, "multi_stream_mla_attn": {"enabled": True}}

# Pages and steps so small that every prompt crosses their borders.
SMALL = {"max_num_tokens": 16, "max_batch_size": 4, "kv_cache_config": {"tokens_per_block": 4}}


def tiny_model(model_type="llama", **changes):
    arguments = copy.deepcopy(SIZES | PARTICULARS.get(model_type, {}) | changes)
    arguments = {name: value for name, value in arguments.items() if value is not ...}
    config = AutoConfig.for_model(model_type, **arguments)
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return sensitive(AutoModelForCausalLM.from_config(config, **plain))


def taking_every_expert(model_type):
    counts = ("num_experts", "num_local_experts", "n_routed_experts")
    (experts,) = (n for name, n in PARTICULARS[model_type].items() if name in counts)
    groups = {"n_group": 1, "topk_group": 1} if model_type in LATENT_FAMILIES else {}
    return tiny_model(model_type, num_experts_per_tok=experts, **groups)


def sensitive(model):
    """Redraw the weights: with the default ones, a dropped feature barely moves the logits."""
    generator = torch.Generator(model.device).manual_seed(0)
    biases = [buffer for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
    for weight in (*model.eval().requires_grad_(False).parameters(), *biases):
        noise = torch.randn(weight.shape, generator=generator, device=model.device)
        weight.copy_(
            noise * max(1, weight.shape[-1]) ** -0.5 if weight.ndim > 1 else weight + 0.3 * noise
        )
    return model


@functools.cache
def byte_tokenizer():
    """Ids 3 to 258 are bytes, then come `ab`, `cd` and `ef`. It and its template both add BOS."""
    merges = [("a", "b"), ("c", "d"), ("e", "f")]
    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "cd", "ef"]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template + "{% if add_generation_prompt %}assistant:{% endif %}",
    )


def random_prompts(*lengths, vocab=VOCAB, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, vocab, (n,), generator=generator).tolist() for n in lengths]


def greedy(max_tokens=6, **others):
    return SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, **others)


@torch.no_grad()
def reference_logprobs(model, ids):
    """Transformers' eager, unbatched, uncached forward pass."""
    ids = torch.tensor([ids], device=model.device)
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return logits[0].float().log_softmax(-1).cpu()


def assert_matches(model, result, tolerance=1e-4):
    """Every logprob in a greedy result is transformers', and every token is its choice."""
    prompt, output = result.prompt_token_ids, result.outputs[0]
    ids = prompt + output.token_ids
    expected = reference_logprobs(model, ids)
    assert output.token_ids == expected[len(prompt) - 1 : -1].argmax(-1).tolist()
    entries = (result.prompt_logprobs or [None] * len(prompt)) + output.logprobs
    assert len(entries) == len(ids)
    for position, entry in enumerate(entries):
        assert entry is None or ids[position] in entry
        for token, found in (entry or {}).items():
            assert abs(found.logprob - expected[position - 1, token]) < tolerance, position


def assert_serves(llm, model, lengths=(1, 7, 8, 9, 40), tolerance=1e-4):
    """Packed, chunked prefill and decode, compared at every position."""
    prompts = random_prompts(*lengths, vocab=llm.vocab_size)
    results = llm.generate(prompts, greedy(10, logprobs=5, prompt_logprobs=5))
    assert len(results) == len(lengths)
    for result in results:
        assert_matches(model, result, tolerance)


class Exporter:
    """Exports a model once, and deploys it with any settings."""

    def __init__(self, model, dtype=torch.float32, **settings):
        self.model = model
        config = Pipeline(Layers(None, settings)).config
        self.checkpoint = open_checkpoint(model, config)
        self.exported = export_model(self.checkpoint, config, dtype)

    def deploy(self, device="cpu", tokenizer=None, **settings):
        pipeline, target = Pipeline(Layers(SMALL, settings)), Target.of(torch.device(device))
        return deploy(self.exported, pipeline, target, tokenizer, self.checkpoint.generation_config)


@functools.cache
def exported(model_type="llama"):
    return Exporter(tiny_model(model_type))


def relative_error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()
