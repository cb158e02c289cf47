"""The model with fake weights and real buffers: all that tracing needs."""

import copy
import functools
import re
import threading
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from autodeploy.checkpoint.source import Checkpoint
from autodeploy.errors import UnsupportedModelError
from autodeploy.export.hooks import IMPLEMENTATION


def build_skeleton(
    checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool
) -> PreTrainedModel:
    if checkpoint.model is not None:
        model = _copy_without_weights(checkpoint.model)
        cast_buffers(model, dtype)
    else:
        model = _from_config(checkpoint, dtype, trust_remote_code)
    model.config._attn_implementation = model.config._experts_implementation = IMPLEMENTATION
    _make_state_fake(model, dtype)
    return model.eval()


def auto_class(config: Any) -> Any:
    """What builds the model. Given no image, a multimodal one is its text decoder."""
    kind = type(config)
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def cast_buffers(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Cast those that a model built in `dtype` has in it. Others, such as RoPE's, must not be."""
    others = {n: b for n, b in model.named_buffers() if b.is_floating_point() and b.dtype != dtype}
    if not others:
        return
    with suppress(Exception), torch.device("meta"):  # the user's own class may need other arguments
        config = copy.deepcopy(model.config)
        built = type(model)._from_config(config, dtype=dtype, attn_implementation="eager")
        for name, buffer in built.named_buffers():
            if name in others and buffer.dtype == dtype:
                _put(model, name, others[name].to(dtype))


def _copy_without_weights(model: PreTrainedModel) -> PreTrainedModel:
    """Copy the modules, not just the config: the user may have changed or replaced some."""
    memo: dict[int, object] = {id(p): nn.Parameter(p.to("meta"), False) for p in model.parameters()}
    memo |= {id(buffer): buffer.to("cpu", copy=True) for buffer in model.buffers()}
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:  # it may hold anything
        raise UnsupportedModelError(f"the model object cannot be copied: {error}") from error


def _from_config(
    checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool
) -> PreTrainedModel:
    try:
        with torch.device("meta"):
            model = auto_class(checkpoint.config).from_config(
                copy.deepcopy(checkpoint.config),
                dtype=dtype,
                attn_implementation="eager",
                trust_remote_code=trust_remote_code,
            )
    except Exception as error:  # the model's own constructor may raise anything
        cause = str(error).partition("\nModel type should be")[0]
        raise UnsupportedModelError(
            f"transformers cannot build {checkpoint.name} as a causal language model: {cause}"
        ) from error
    # Buffers that no checkpoint holds get their values as `from_pretrained` gives them.
    for name, buffer in list(model.named_non_persistent_buffers()):
        blank = torch.nan if buffer.is_floating_point() else 0
        _put(model, name, torch.full_like(buffer, blank, device="cpu"))
    model.initialize_weights()
    return model


def _make_state_fake(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Fake CPU tensors, since on `meta` a model's own `torch.tensor(...)` would lose its value.

    Tied weights are untied here. Their recipes tie them again.
    """
    kept = model._get_dtype_plan(dtype)  # patterns of the modules that stay in float32
    parameters = dict(model.named_parameters(remove_duplicate=False))
    state = model.state_dict()
    if threading.current_thread() is not threading.main_thread():
        _enter_fake_mode_in_a_lasting_thread()
    with FakeTensorMode():
        for name, tensor in state.items():
            wanted = tensor.dtype
            if tensor.is_floating_point():
                matches = (
                    to for key, to in kept.items() if re.search(key.replace("*", ".*"), name)
                )
                wanted = next(matches, dtype if name in parameters else wanted)
            fake = torch.empty(tensor.shape, dtype=wanted)
            _put(model, name, nn.Parameter(fake, False) if name in parameters else fake)


@functools.cache
def _enter_fake_mode_in_a_lasting_thread() -> None:
    """With no GPU, torch 2.11 keeps a pointer into the first thread to enter, even once it ends."""
    entered = threading.Event()

    def stay() -> None:
        with FakeTensorMode():
            pass
        entered.set()
        threading.Event().wait()

    threading.Thread(target=stay, name="autodeploy-fake-mode", daemon=True).start()
    entered.wait()


def _put(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
