"""Long prompts with no cached prefix go to torch's SDPA, whose cuDNN kernel is faster than ours."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autodeploy.custom_ops.attention import AttentionOptions
from autodeploy.custom_ops.registry import HALF_DTYPES
from autodeploy.custom_ops.step import Step

SHORTEST = 4096
PADDING = 1024  # cuDNN builds a plan for each length, so lengths are rounded up to few


class LongPrompt(NamedTuple):
    tokens: slice  # of the step
    slots: Tensor  # of the cache. Padding repeats the last, since free slots may hold NaN

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """`q` is [tokens, heads, width], and `k` and `v` have a row for each of `slots`."""
        count = len(q)
        q = F.pad(q, (0, 0, 0, 0, 0, len(k) - count)) if count < len(k) else q
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return out[0].transpose(0, 1)[:count]


def sdpa_fits(q: Tensor, options: AttentionOptions, sinks: Tensor | None) -> bool:
    """Whether SDPA has a fused kernel for this attention."""
    plain = options == AttentionOptions(options.scale) and sinks is None
    return plain and q.dtype in HALF_DTYPES and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256


def is_long_prompt(cached: int, length: int) -> bool:
    """Its step must run outside CUDA graphs, which cannot make this choice."""
    return cached == 0 and length >= SHORTEST


def find_long_prompts(step: Step) -> list[LongPrompt]:
    """Those among the step's last sequences, which the scheduler sorts by their token counts."""
    host, prompts = step.host, []
    for index in reversed(range(step.shape.sequences)):
        start, end = map(int, host.query_starts[index : index + 2])
        length = int(host.lengths[index])
        if not is_long_prompt(length - (end - start), length):
            break
        slots = step.device.cache_slots[start:end]
        prompts.append(
            LongPrompt(
                slice(start, end), torch.cat((slots, slots[-1:].expand(-len(slots) % PADDING)))
            )
        )
    return prompts


def without_last(step: Step, count: int) -> Step:
    """The step without its last `count` sequences, which are prefills."""
    shape = step.shape
    sequences = shape.sequences - count
    tokens = int(step.host.query_starts[sequences]) if count else shape.tokens
    shape = shape._replace(tokens=tokens, sequences=sequences, prefills=shape.prefills - count)
    return Step(shape, step.host, step.device)
