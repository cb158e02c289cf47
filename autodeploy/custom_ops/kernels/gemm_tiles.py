"""How `gemm` cuts up a product. The formulas were fitted on an H100, within whole layers."""

from typing import NamedTuple

from triton.language.target_info import current_target

from autodeploy.custom_ops.kernels.layout import blocks, power_of_two
from autodeploy.formats import Matrix, Quantized, bits_per_weight

SKINNY_TOKENS = 16  # the fewest that a tile holds
FP8_DEPTH = 128  # of a tile whose inputs are FP8; it is also the group of block FP8
SMALL_BYTES = 14 << 20  # a matrix this small takes less time to read than to get started on
ENOUGH_PROGRAMS = 80
LARGE_SHARED_MEMORY = (90, 100, 103)  # compute capabilities with 227 KB for a program
STAGE_BYTES = 80_000  # of the 99 KB that the others have at least


class Tile(NamedTuple):
    tokens: int
    rows: int
    depth: int
    stages: int
    warps: int = 4
    slices: int = 1
    splits: int = 1
    early: bool = False  # whether the next kernel may start before this one's loop has ended


def has_large_shared_memory() -> bool:
    return getattr(current_target(), "arch", None) in LARGE_SHARED_MEMORY


def prefers_gemm(tokens: int, weight: Matrix) -> bool:
    """With more tokens cuBLAS is faster, even if a quantized weight must be expanded for it."""
    if isinstance(weight, Quantized):
        return tokens <= (384 if bits_per_weight(weight) == 4 else 192)
    return tokens <= (160 if weight.nbytes <= SMALL_BYTES else 64)


def gemm_tile(tokens: int, n: int, k: int, gated: bool, bits: int, fp8_inputs: bool) -> Tile:
    if fp8_inputs:
        return Tile(min(power_of_two(tokens), 64), 64, FP8_DEPTH, 3 if gated else 4)
    if bits == 4:
        tile = _for_four_bits(tokens, n, k, gated)
    else:
        tile = (_for_few if tokens <= SKINNY_TOKENS else _for_many)(tokens, n, k, gated, bits)
    # After a longer kernel, the next one's programs would crowd onto the few free multiprocessors.
    small = n * k * (1 + gated) * bits // 8 <= SMALL_BYTES
    tile = tile._replace(early=small and (gated or n > k))
    if has_large_shared_memory():
        return tile
    depth = min(tile.depth, 128) if bits == 4 else tile.depth  # there, decoded tiles take room too
    stage = depth * (2 * tile.tokens + tile.rows * (1 + gated) * bits // 8)
    return tile._replace(depth=depth, stages=max(2, min(tile.stages, STAGE_BYTES // stage)))


def _for_few(tokens: int, n: int, k: int, gated: bool, bits: int) -> Tile:
    if n >= 2048 and (gated or (n > k and bits == 16)):
        # With many stages, two programs do not fit on one multiprocessor while another idles.
        alone = blocks(n, 64) <= 128 and bits == 16
        return Tile(SKINNY_TOKENS, 64, 128, 6 - gated if alone else 3)
    if bits == 16:
        return Tile(SKINNY_TOKENS, 16, 256, 8 if blocks(n, 16) <= 128 else 6, slices=4)
    if n > k:
        return Tile(SKINNY_TOKENS, 16, 512, 4, slices=4)
    splits = _splits(512, blocks(n, 32), k, 1024)
    return Tile(SKINNY_TOKENS, 32, 256, 4, warps=2, splits=splits)


def _for_many(tokens: int, n: int, k: int, gated: bool, bits: int) -> Tile:
    block = min(power_of_two(tokens), 64)
    if tokens > 64 and _programs(tokens, block, n) > 128:
        return Tile(block, 64, 64, 4 if gated else 6)
    if gated:
        return Tile(block, 64, 128, 3)
    if _programs(tokens, block, n) < ENOUGH_PROGRAMS and k < 4096:
        block = 32
    splits = _splits(ENOUGH_PROGRAMS, _programs(tokens, block, n), k, 1024)
    return Tile(block, 64, 128, 5 if block == 32 else 4, splits=splits)


def _for_four_bits(tokens: int, n: int, k: int, gated: bool) -> Tile:
    """Decoding is the work, so a tile takes all the tokens it can, and programs are many."""
    block = max(SKINNY_TOKENS, min(power_of_two(tokens), 128))
    if gated:
        wide = Tile(block, 128, 128, 3, warps=8)
        return wide if block == 128 else Tile(block, 64, 256, 2 if block == 64 else 4)
    splits = _splits(192 if block == 128 else 256, _programs(tokens, block, n), k, 512)
    if block >= 64:
        return Tile(block, 64, 128, 3 if block == 128 else 4, splits=splits)
    if block == SKINNY_TOKENS and k // splits > 2048:
        return Tile(block, 64, 512, 3, splits=splits)
    return Tile(block, 64, 256, 4, splits=splits)


def _programs(tokens: int, block: int, n: int) -> int:
    return blocks(tokens, block) * blocks(n, 64)


def _splits(wanted: int, programs: int, k: int, shortest: int) -> int:
    return max(1, min(power_of_two(blocks(wanted, programs)), k // shortest))
