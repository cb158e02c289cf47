"""One program's passes over a whole row of logits, which the L2 cache holds.

Token `i` is in lane `i % LANES`. A pass leaves one number for each lane in registers, and
finding a token then takes only a look at one lane's few logits.
"""

from typing import Any

import triton
import triton.language as tl

from autodeploy.custom_ops.kernels.layout import blocks, power_of_two

LANES, WARPS = 4096, 16
TILE = tl.constexpr(4)  # tokens of each lane that are loaded at once


def lanes_of(vocab: int) -> dict[str, Any]:
    """The launch arguments of a kernel that has a program for each row."""
    depth = power_of_two(blocks(vocab, LANES))
    return {"VOCAB": vocab, "LANES": LANES, "DEPTH": depth, "num_warps": WARPS}


@triton.jit
def load_logits(row, tokens, VOCAB: tl.constexpr):
    return tl.load(row + tokens, tokens < VOCAB, other=float("-inf")).to(tl.float32)


@triton.jit
def tile_tokens(start, LANES: tl.constexpr):
    return start + tl.arange(0, TILE)[:, None] * LANES + tl.arange(0, LANES)[None, :]


@triton.jit
def weigh(x, top, temperature, floor, above):
    """Unnormalised probabilities, and 0 unless `x` is at least `floor` and more than `above`."""
    weights = tl.exp2((x - top) * (1.4426950408889634 / temperature))
    return tl.where((x >= floor) & (x > above), weights, 0.0)


@triton.jit
def lane_masses(row, top, temperature, floor, above, VOCAB: tl.constexpr, LANES: tl.constexpr):
    masses = tl.zeros([LANES], tl.float32)
    for start in range(0, VOCAB, TILE * LANES):
        x = load_logits(row, tile_tokens(start, LANES), VOCAB)
        masses += tl.sum(weigh(x, top, temperature, floor, above), 0)
    return masses
