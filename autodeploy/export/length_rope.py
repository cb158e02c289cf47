"""RoPE whose frequencies depend on the length of the sequence: `longrope` and `dynamic`.

Such a module branches on the largest position, so it cannot be traced. It is run instead, and
tracing sees a look-up: in what it gave on each side of the branch, or for `dynamic` beyond the
branch, in a table of the frequencies for each length.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import ROPE_INIT_FUNCTIONS

from autodeploy.export.hooks import is_long_site
from autodeploy.export.refusal import refuse_failure

type Rotary = Callable[[Tensor], Any]  # from positions [1, tokens] to the module's result

PROBE_POSITIONS = 64


def has_dynamic_rope(config: Any) -> bool:
    """Such a model is made to run beyond its max_position_embeddings."""
    parameters = getattr(config, "rope_parameters", None) or {}
    kinds = (p for p in (parameters, *parameters.values()) if isinstance(p, dict))
    return any(kind.get("rope_type") == "dynamic" for kind in kinds)


def tabulate_length_rope(model: Any, max_seq_len: int) -> None:
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        kinds = kinds if isinstance(kinds, dict) else {None: kinds}
        if any("dynamic" in str(kind) or kind == "longrope" for kind in kinds.values()):
            x = torch.empty(0, dtype=model.get_input_embeddings().weight.dtype)
            try:
                rotaries = {
                    key: _tabulate(module, x, key, kind, max_seq_len) for key, kind in kinds.items()
                }
            except Exception as error:  # the model's own code
                raise refuse_failure(model, error) from error
            module.forward = partial(_forward, rotaries, x.dtype)


def _forward(
    rotaries: dict[str | None, Rotary], dtype: torch.dtype,
    x: Tensor, position_ids: Tensor, layer_type: str | None = None,
) -> Any:  # fmt: skip
    if x.dtype != dtype or position_ids.ndim != 2:
        raise NotImplementedError("RoPE that depends on the length has unusual inputs")
    return rotaries[layer_type](position_ids)


def _tabulate(module: Any, x: Tensor, layer_type: str | None, kind: str, length: int) -> Rotary:
    def run(tokens: int) -> tuple[list[Tensor], Any]:
        return tree_flatten(module(x, torch.arange(tokens)[None], *filter(None, [layer_type])))

    (first, *_), structure = run(1)  # which also undoes what longer sequences did to a model object
    parameters, threshold = module.config.rope_parameters, length
    if kind == "longrope":
        parameters = parameters[layer_type] if layer_type else parameters
        threshold = min(parameters["original_max_position_embeddings"], length)
    elif "dynamic" in kind and length > module.original_max_seq_len:
        return _dynamic(module, layer_type, kind, length, first.dtype)
    # Tables have the rows for short sequences and then, after `threshold` rows, for long ones.
    regimes = [run(tokens)[0] for tokens in sorted({threshold, length})]
    tables = [torch.cat(parts, 1).squeeze(0) for parts in zip(*regimes, strict=True)]

    def look_up(positions: Tensor) -> Any:
        if threshold < length:
            positions = positions + is_long_site(positions, threshold, False) * threshold
        return tree_unflatten([F.embedding(positions, table) for table in tables], structure)

    return look_up


def _dynamic(
    module: Any, layer_type: str | None, kind: str, length: int, dtype: torch.dtype
) -> Rotary:
    threshold = module.original_max_seq_len
    lengths = torch.arange(threshold + 1, length + 1)[:, None]
    long, _ = ROPE_INIT_FUNCTIONS[kind](module.config, seq_len=lengths, layer_type=layer_type)
    short = getattr(module, f"{layer_type}_inv_freq" if layer_type else "inv_freq")
    rows = torch.cat((short[None].float(), long))

    def turn(table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        excess = is_long_site(positions, threshold, True)
        angles = positions[..., None].float() * F.embedding(excess, table)
        return angles.cos().to(dtype), angles.sin().to(dtype)

    probe = torch.arange(min(PROBE_POSITIONS, length))
    positions = F.pad(probe, (0, 1), value=length - 1)[None]
    wanted, _ = tree_flatten(module(torch.empty(0), positions, *filter(None, [layer_type])))
    expected = torch.cat(wanted)[:, :-1]
    for table in (rows.repeat(1, 2), rows.repeat_interleave(2, 1), rows):  # the usual layouts
        angles = probe[:, None] * table[-1]
        found = torch.stack((angles.cos(), angles.sin()))
        if found.shape == expected.shape and found.allclose(expected, atol=1e-4):
            return partial(turn, table)
    raise NotImplementedError(f"this form of dynamic RoPE is served up to max_seq_len {threshold}")
