"""`verify`: the deployed engine against transformers."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from pydantic import BaseModel, computed_field
from torch.fx import GraphModule, Node

from autodeploy.config import Layers
from autodeploy.config.layers import Source
from autodeploy.custom_ops import attention, is_long
from autodeploy.custom_ops.backends import BACKENDS
from autodeploy.custom_ops.is_long import LongAfter
from autodeploy.debug.blame import Culprit, Search
from autodeploy.debug.builds import title, variant, with_layers
from autodeploy.debug.kernel_check import check_kernels, severity
from autodeploy.debug.ops import formats_of
from autodeploy.debug.reference import Check, Phases, Yardstick, borrowed_weights
from autodeploy.debug.requests import Script, Stepper, room_for
from autodeploy.debug.text import size, table
from autodeploy.deploy import Build, Model
from autodeploy.errors import ConfigError
from autodeploy.graph.nodes import arguments, tensors
from autodeploy.llm import LLM
from autodeploy.progress import progress
from autodeploy.runtime.memory import available_memory
from autodeploy.runtime.transfer import on_device
from autodeploy.transforms import Pipeline


class Verification(BaseModel):
    title: str
    notes: list[str]
    checks: list[Check]
    culprit: Culprit | None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        rows = [("", "error", "allowed", "", "")] + [
            (
                c.name,
                f"{c.error:.2e}",
                f"{c.allowed:.2e}",
                "ok" if c.passed else "FAILED",
                c.measure,
            )
            for c in self.checks
        ]
        verdict = self.culprit or "The engine agrees with transformers."
        return "\n".join([self.title, *self.notes, "", table("<>><<", rows), "", str(verdict)])


def verify(
    model: Model,
    config: Source | Sequence[Source] | None = None,
    *,
    layers: int | None = None,
    prompt_tokens: int = 96,
    tolerance: float = 1e-3,
    **settings: Any,
) -> Verification:
    """Compare the engine with transformers, and if they disagree, find where they first do.

    `layers` keeps only the model's first layers. `prompt_tokens` is the length of the longest
    prompt, and `tolerance` the largest difference of a logprob in float32.
    """
    if prompt_tokens < 2 or not tolerance > 0:
        raise ConfigError("prompt_tokens must be at least 2, and tolerance above 0")
    build = Build(model, with_layers(model, Pipeline(Layers(config, settings)), layers))
    _require_room(build)
    phases = _phases(_script(build), prompt_tokens)
    notes = [f"Both hold the same {kind} weights."] if (kind := borrowed_weights(build)) else []
    notes += _gaps(build, phases, layers, prompt_tokens)
    if reason := _why_not_whole(build):
        notes.append(f"{reason}, so it is judged whole in float32, and then kernel by kernel.")
        checks, culprit = _whole(model, _in_float32(model, build), phases, tolerance)
        kernel_checks, kernel = _by_kernel(build, phases)
        checks, culprit = checks + kernel_checks, culprit or kernel
    else:
        checks, culprit = _whole(model, build, phases, tolerance)
    return Verification(title=title(build), notes=notes, checks=checks, culprit=culprit)


def _require_room(build: Build) -> None:
    """Transformers holds the model in float32, and reads a checkpoint into the host's memory."""
    weights = (node.meta["recipe"] for node in build.exported.graph.graph.find_nodes(op="get_attr"))
    needed = sum(math.prod(weight.shape) for weight in weights) * torch.float32.itemsize
    gc.collect()  # whatever held the model before
    for device in [build.target.device, *[torch.device("cpu")] * (not borrowed_weights(build))]:
        if needed > (available := available_memory(device)):
            raise ConfigError(
                f"verify needs the model in float32, which takes {size(needed)}, and {device} has "
                f"{size(available)} free; keep only its first layers, as with --layers 2"
            )


def _gaps(build: Build, phases: Phases, layers: int | None, prompt_tokens: int) -> Iterator[str]:
    """What the verdict does not cover."""
    if layers is not None and build.checkpoint.lost_layers:
        yield f"The model is cut after {layers} layers."
    if prompt_tokens > (limit := build.exported.max_seq_len):
        yield f"The prompts are cut at max_seq_len, {limit} tokens."
    longest = max(len(request.ids) for requests in phases.values() for request in requests)
    sites = build.exported.graph.graph.find_nodes(op="call_function", target=attention)
    options = (arguments(site)["options"] for site in sites)
    for reach in sorted({option.window or option.chunk or limit for option in options}):
        if longest <= reach < limit:
            yield f"No request passes the window of {reach} tokens; --prompt-tokens can."


def _script(build: Build) -> Script:
    exported = build.exported
    sites = map(arguments, exported.graph.graph.find_nodes(op="call_function", target=is_long))
    long_after = next((LongAfter(site["threshold"], site["dynamic"]) for site in sites), None)
    return Script(exported.vocab_size, exported.max_seq_len, long_after)


def _phases(script: Script, prompt_tokens: int) -> Phases:
    return {
        "prefill": [script.request(prompt_tokens, scored=True)],
        "decode": [script.request(19, decodes=32)],
        "mixed batch": [  # prompts, whole and in chunks, that arrive while others decode
            script.request(1, decodes=11),
            script.request(7, decodes=10),
            script.request(prompt_tokens, decodes=8, arrival=1),
            script.request(13, 22, 2, decodes=6, arrival=2),
            script.request(33, decodes=6, arrival=3),
        ],
    }


def _whole(
    model: Model, build: Build, phases: Phases, tolerance: float
) -> tuple[list[Check], Culprit | None]:
    with on_device(build.target.device), torch.no_grad(), progress("Running transformers"):
        yardstick = Yardstick(build, phases, tolerance)
    with _serve(build, phases) as llm, on_device(llm.device), torch.inference_mode():
        stepper, checks = Stepper(llm), []
        for phase, requests in phases.items():
            try:
                checks.append(yardstick.check(phase, stepper.logits(requests)))
            except ConfigError:
                raise
            except Exception as error:  # a wrong graph may raise anything
                checks.append(Check(phase, f"a step raised {error!r:.200}", torch.nan, 0))
    failed = {check.name: phases[check.name] for check in checks if not check.passed}
    if not failed:
        return checks, None
    if build.dtype != torch.float32:  # a fault that shows there too stands far above the noise
        with suppress(ConfigError):  # it may not fit
            if culprit := _whole(model, _in_float32(model, build), failed, tolerance)[1]:
                return checks, culprit
    with on_device(llm.device), torch.inference_mode():
        return checks, Search(build, stepper, failed, yardstick).culprit()


def _by_kernel(build: Build, phases: Phases) -> tuple[list[Check], Culprit | None]:
    with _serve(build, phases) as llm, on_device(llm.device), torch.inference_mode():
        found = check_kernels(llm.graph, Stepper(llm), phases)
    worst = {check.name: check for check in sorted(found.values(), key=severity)}
    wrong = (Culprit.kernel("select_kernels", n, c) for n, c in found.items() if not c.passed)
    return [worst[name] for name in sorted(worst)], next(wrong, None)


def _serve(build: Build, phases: Phases) -> LLM:
    gc.collect()  # whatever held the model before
    requests = [request for requests in phases.values() for request in requests]
    return build.serve(build.pipeline.overridden(room_for(requests, build.pipeline.config)))


def _in_float32(model: Model, build: Build) -> Build:
    backend = build.pipeline.config.attn_backend
    narrow = [
        b.name for b in BACKENDS if torch.float32 not in (b.support.dtypes or [torch.float32])
    ]
    settings = {
        "dtype": "float32",
        "kv_cache_config": {"dtype": "float32"},
        "attn_backend": "auto" if backend in narrow else backend,
    }
    return Build(model, variant(build.pipeline, settings))


def _why_not_whole(build: Build) -> str | None:
    """Why transformers' own error says nothing of what the engine's may be."""
    module, _ = build.rewrite(variant(build.pipeline, {}).only(build.pipeline.weight_free()))
    caches = {site.cache_dtype for site in module.meta["attention_sites"]}
    if caches - {build.dtype, torch.float32}:
        return "The cache is rounded"
    if any(format.fp8_inputs for node in module.graph.nodes for format in formats_of(node)):
        return "The inputs of large products are rounded to FP8"
    if build.dtype != torch.float32 and _makes_choices(build.exported.graph):
        return "Rounding flips this model's choices, such as of experts"
    return None


def _makes_choices(module: GraphModule) -> bool:
    """Whether any op turns activations into indices, as a router does."""

    def dtypes(node: Node) -> list[torch.dtype]:
        return [x.dtype for x in tensors(node.meta.get("val"))]

    activations = set(module.graph.find_nodes(op="placeholder")[:1])
    for node in module.graph.nodes:
        sources = activations.intersection(node.all_input_nodes)
        if sources and dtypes(node):
            activations.add(node)
        reads_floats = any(dtype.is_floating_point for n in sources for dtype in dtypes(n))
        if reads_floats and torch.int64 in dtypes(node):
            return True
    return False
