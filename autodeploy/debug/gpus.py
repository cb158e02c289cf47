"""Cards to plan for when none is present."""

import re
from typing import NamedTuple

from autodeploy.errors import ConfigError


class Gpu(NamedTuple):
    capability: tuple[int, int]
    gib: float  # free for a model, once CUDA has started


GPUS = {
    "a10g": Gpu((8, 6), 21.5),
    "a100": Gpu((8, 0), 78.5),
    "a100-40gb": Gpu((8, 0), 39),
    "l4": Gpu((8, 9), 21.5),
    "l40s": Gpu((8, 9), 44),
    "h100": Gpu((9, 0), 78.5),
    "h200": Gpu((9, 0), 139),
    "b200": Gpu((10, 0), 177.5),
    "rtx3090": Gpu((8, 6), 23),
    "rtx4090": Gpu((8, 9), 23),
    "rtx5090": Gpu((12, 0), 30.5),
}


def find_gpu(name: str) -> Gpu:
    """`name` is in GPUS, or is a compute capability and a size in GiB, such as "9.0:80"."""
    plain = name.lower().replace(" ", "")
    if given := re.fullmatch(r"(\d\d?)\.(\d)[:,](\d{1,6}(?:\.\d+)?)(?:gi?b)?", plain):
        return Gpu((int(given[1]), int(given[2])), float(given[3]))
    if plain not in GPUS:
        raise ConfigError(
            f"gpu takes one of {', '.join(GPUS)}, or a compute capability and GiB such as 9.0:80; "
            f"not {name!r}"
        )
    return GPUS[plain]
