"""RoPE whose frequencies depend on the length of the sequence: `longrope` and `dynamic`.

Such a module branches on the largest position, so it cannot be traced. It is run instead, once on
each side of the branch, and tracing sees a look-up in what it gave. `dynamic` branches only beyond
the model's max_position_embeddings, which is also the most that max_seq_len can be.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from autodeploy.export.hooks import is_long_site
from autodeploy.export.refusal import refuse_failure


def tabulate_length_rope(model: Any, max_seq_len: int) -> None:
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        kinds = kinds if isinstance(kinds, dict) else {None: kinds}
        if any("dynamic" in str(kind) or kind == "longrope" for kind in kinds.values()):
            x = torch.empty(0, dtype=model.get_input_embeddings().weight.dtype)
            try:
                tables = {
                    key: _run(module, x, key, kind, max_seq_len) for key, kind in kinds.items()
                }
            except Exception as error:  # the model's own code
                raise refuse_failure(model, error) from error
            module.forward = partial(_look_up, tables, x.dtype)


def _run(module: Any, x: Tensor, layer_type: str | None, kind: str, length: int) -> tuple[Any, ...]:
    """Tables with the rows for short sequences and then, after `threshold` rows, for long ones."""
    parameters, threshold = module.config.rope_parameters, length
    if kind == "longrope":
        parameters = parameters[layer_type] if layer_type else parameters
        threshold = min(parameters["original_max_position_embeddings"], length)
    elif "dynamic" in kind and length > module.original_max_seq_len:
        raise NotImplementedError(f"dynamic RoPE beyond {module.original_max_seq_len} tokens")

    def run(tokens: int) -> tuple[list[Tensor], Any]:
        return tree_flatten(module(x, torch.arange(tokens)[None], *filter(None, [layer_type])))

    _, structure = run(1)  # which also undoes what longer sequences did to a model object
    regimes = [run(tokens)[0] for tokens in sorted({threshold, length})]
    tables = [torch.cat(parts, 1).squeeze(0) for parts in zip(*regimes, strict=True)]
    return tables, structure, threshold if threshold < length else None


def _look_up(
    by_layer_type: dict[str | None, Any], dtype: torch.dtype,
    x: Tensor, position_ids: Tensor, layer_type: str | None = None,
) -> Any:  # fmt: skip
    if x.dtype != dtype or position_ids.ndim != 2:
        raise NotImplementedError("RoPE that depends on the length has unusual inputs")
    tables, structure, threshold = by_layer_type[layer_type]
    if threshold is not None:
        position_ids = position_ids + is_long_site(position_ids, threshold) * threshold
    return tree_unflatten([F.embedding(position_ids, table) for table in tables], structure)
