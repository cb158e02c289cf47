"""Codes and their values.

Eight 4-bit codes share a word. Columns 2j and 2j + 1 lie at the same bits of its low and high
half, so that a few integer instructions turn both into one pair of float16 numbers.
"""

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E4M3_MAX, FP4_MAX = 448.0, 6.0

# For each of a half's FP4 codes: the bit of its sign, and the lowest of its other three.
FP4_BITS = ((15, 9), (12, 6), (14, 3), (13, 0))
INT4_BITS = ((3, 0), (7, 4), (11, 8), (15, 12))

PACKED_AT_ONCE = 1 << 16, 1 << 24  # words: on a CPU, whose cache should hold them, and on a GPU


def to_e4m3(x: Tensor) -> Tensor:
    """Rounded to the nearest. torch's own cast turns what is out of range into NaN."""
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)


def e4m3_values(codes: Tensor) -> Tensor:
    """As a cast from float8, which a CPU does one value at a time. NaN's code reads as 480."""
    bits = codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(2**8)


def fp4_values(words: Tensor) -> Tensor:
    """At bits 15 and 11 to 9 of a float16, a code is its value times 2 ** -14."""
    moved = words, words << 3, (words & 0x40384038) * 66, (words & 0x20072007) * 516
    pairs = torch.stack(moved, -1).bitwise_and_(0x8E008E00 - 2**32).flatten(-2)
    return pairs.view(torch.float16).float().mul_(2**14)


def int4_values(words: Tensor) -> Tensor:
    pairs = torch.stack([words >> shift for _, shift in INT4_BITS], -1).bitwise_and_(0x000F000F)
    return pairs.flatten(-2).view(torch.int16).float()


def pack_words(pairs: Tensor, fp4: bool) -> Tensor:
    """Words from bytes that each hold an even column in their low nibble, and the next above it."""
    given = pairs.contiguous().view(torch.int32)
    words, size = torch.zeros_like(given), PACKED_AT_ONCE[given.is_cuda]
    for piece, out in zip(given.view(-1).split(size), words.view(-1).split(size), strict=True):
        for index, (top, rest) in enumerate(FP4_BITS if fp4 else INT4_BITS):
            byte = piece >> 8 * index
            pair = byte & 15 | (byte & 0xF0) << 12
            out |= (pair >> 3 & 0x00010001) << top | (pair & 0x00070007) << rest
    return words


def split_nibbles(packed: Tensor) -> Tensor:
    """The nibbles along the last dimension, lowest first, as uint8."""
    packed = packed.contiguous().view(torch.uint8)
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def join_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4
