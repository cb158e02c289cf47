"""Judging 16-bit results: the error against float32 may be 1.5 times transformers' own."""

import copy

import torch

from tests.models import greedy, relative_error

# A small pool, so that several test processes can share one GPU.
MODEST = {"max_seq_len": 2048, "kv_cache_config": {"max_tokens": 8192}}


def record_logits(llm):
    """From now on, keep the logits behind every sampled token, by prompt and position."""
    runner, recorded = llm.engine.runner, {}
    run = runner.run

    def run_and_record(batch):
        logits = run(batch)
        for work, row in zip(batch, logits, strict=False):
            prompt = tuple(work.sequence.tokens[: work.sequence.prompt_length])
            recorded[prompt, work.end - 1] = row.clone()
        return logits

    runner.run = run_and_record
    return recorded


@torch.no_grad()
def assert_within_yardstick(llm, model, batches, new_tokens=12, exact_model=None):
    """`model` is in 16 bits. Each batch is judged on its prefills, and on its decodes."""
    recorded = record_logits(llm)
    exact_model = (exact_model or copy.deepcopy(model)).to(model.device, torch.float32)
    for prompts in batches:
        ours, theirs, exact = [], [], []
        for result in llm.generate(prompts, greedy(new_tokens)):
            prompt = result.prompt_token_ids
            ids = torch.tensor([prompt + result.outputs[0].token_ids[:-1]], device=model.device)
            positions = range(len(prompt) - 1, ids.shape[1])
            ours.append(torch.stack([recorded[tuple(prompt), p] for p in positions]))
            for rows, reference in ((theirs, model), (exact, exact_model)):
                rows.append(reference(ids, use_cache=False, logits_to_keep=new_tokens).logits[0])
        ours, theirs, exact = map(torch.stack, (ours, theirs, exact))
        for phase, rows in (("prefill", slice(0, 1)), ("decode", slice(1, None))):
            errors = [relative_error(x[:, rows], exact[:, rows]) for x in (ours, theirs)]
            print(f"{len(prompts)} x {phase}: error {errors[0]:.4f}, transformers' {errors[1]:.4f}")
            assert errors[0] <= 1.5 * errors[1], phase
