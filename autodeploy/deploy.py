"""From a model to a running engine: open, export, rewrite, plan the memory, load, warm up."""

import functools
import gc
import logging
import os
import threading
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule
from transformers import PreTrainedModel

from autodeploy.checkpoint.source import Checkpoint, open_checkpoint
from autodeploy.config import Config, Layers
from autodeploy.config.layers import Source
from autodeploy.custom_ops.block_table import tables_of
from autodeploy.custom_ops.registry import Target
from autodeploy.errors import ConfigError
from autodeploy.export import Exported, export_model
from autodeploy.graph.nodes import value
from autodeploy.llm import LLM
from autodeploy.runtime.engine import Engine
from autodeploy.runtime.memory import available_memory, plan_memory
from autodeploy.runtime.rehearsal import compiling_kernels
from autodeploy.runtime.requests import Limits, RequestBuilder
from autodeploy.runtime.runner import Runner
from autodeploy.runtime.sampler import Sampler
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.runtime.text import Text
from autodeploy.runtime.transfer import on_device
from autodeploy.transforms import Pipeline, Report, Stage
from autodeploy.transforms.dump import Dump
from autodeploy.transforms.manager import EXPORT, WEIGHT_FREE_STAGES, Observer

logger = logging.getLogger("autodeploy")

type Model = str | os.PathLike[str] | PreTrainedModel


# torch.export keeps its state in globals, and each memory plan must see the models before it.
BUILDING = threading.RLock()


def auto_deploy(
    model: Model,
    config: Source | Sequence[Source] | None = None,
    *,
    tokenizer: Any = None,
    **settings: Any,
) -> LLM:
    """Compile a hub id, a folder or a transformers model, and start serving it.

    `config` names YAML files that override `default.yaml` in order, and `settings` override those.
    `tokenizer` is a transformers tokenizer to use in place of the checkpoint's.
    """
    pipeline = Pipeline(layers := Layers(config, settings))
    if pipeline.config.world_size > 1:
        from autodeploy.ranks import deploy_ranks

        return deploy_ranks(model, layers, pipeline, tokenizer)
    build = Build(model, pipeline)
    return build.serve(pipeline, build.tokenizer(tokenizer))


def build_graph(
    model: Model,
    config: Source | Sequence[Source] | None = None,
    *,
    capability: tuple[int, int] | None = None,
    stop_after: str | None = None,
    **settings: Any,
) -> tuple[GraphModule, Report]:
    """The final graph and its report, without reading or allocating any weights.

    `capability`, such as (9, 0), builds for a GPU that need not be present. `stop_after` names
    the last pass to run, or is "export" for none. Only a pass that needs weights loads them.
    """
    pipeline = Pipeline(Layers(config, settings))
    names = pipeline.weight_free() if stop_after is None else pipeline.up_to(stop_after)
    if set(names) <= set(pipeline.weight_free()):
        pipeline = pipeline.overridden({"skip_loading_weights": True})
    elif capability is not None:
        raise ConfigError(f"{stop_after} needs the device itself, so `capability` cannot be set")
    return Build(model, pipeline, capability).rewrite(pipeline.only(names))


class Build:
    """A model that is exported once, for the graphs and engines of any number of pipelines."""

    def __init__(
        self, model: Model, pipeline: Pipeline, capability: tuple[int, int] | None = None
    ) -> None:
        self.pipeline = pipeline
        if capability is None:
            self.target = choose_target(pipeline.config)
        else:
            self.target = Target(torch.device("cuda"), capability)
        self.checkpoint = open_checkpoint(model, pipeline.config)
        self.dtype = _choose_dtype(pipeline.config, self.target, self.checkpoint)

    @functools.cached_property
    def exported(self) -> Exported:
        with BUILDING:
            start = time.perf_counter()
            exported = export_model(self.checkpoint, self.pipeline.config, self.dtype)
            self.export_seconds = time.perf_counter() - start
        return exported

    def tokenizer(self, given: Any) -> Any:
        if given is None:
            return self.checkpoint.load_tokenizer(self.pipeline.config)
        if not hasattr(given, "apply_chat_template"):
            raise ConfigError(f"tokenizer takes a transformers tokenizer, not {given!r:.80}")
        return given

    def rewrite(self, pipeline: Pipeline, *observers: Observer) -> tuple[GraphModule, Report]:
        with BUILDING:
            report = Report()
            module, observers = _fresh_graph(self.exported, pipeline.config, *observers)
            pipeline.run(module, self.exported, self.target, report, observers=observers)
        return module, report

    def serve(self, pipeline: Pipeline, tokenizer: Any = None) -> LLM:
        with BUILDING:
            generation_config = self.checkpoint.generation_config
            return deploy(self.exported, pipeline, self.target, tokenizer, generation_config)


def deploy(
    exported: Exported, pipeline: Pipeline, target: Target, tokenizer: Any, generation_config: Any
) -> LLM:
    """Serve an exported model, which is left as it is for other pipelines."""
    if pipeline.config.world_size > 1:
        raise ConfigError("this runs in one process, so world_size must be 1")
    built = Deployment(exported, pipeline, target, available_memory(target.device))
    requests = built.requests(tokenizer, generation_config)
    built.load()
    built.start()
    return built.llm(
        Engine(built.scheduler(), built.runner, built.sampler, target.device), requests
    )


class Deployment:
    """One device's graph on its way to an engine. It is planned, then loaded and started."""

    def __init__(
        self, exported: Exported, pipeline: Pipeline, target: Target, available: int, rank: int = 0
    ) -> None:
        self._exported, self._pipeline, self._target = exported, pipeline, target
        config, device = pipeline.config, target.device
        (self.module, self._observers), self.report = _fresh_graph(exported, config), Report()
        self.module.meta["rank"] = rank
        self._run_passes(WEIGHT_FREE_STAGES)
        self.memory = plan_memory(self.module, config, exported.max_seq_len, device, available)
        logger.info("%s, %s", device, self.memory)
        self.config = self.memory.fit(config)

    def requests(self, tokenizer: Any, generation_config: Any) -> RequestBuilder:
        config, exported = self.config, self._exported
        whole_prompt = None if config.enable_chunked_prefill else config.max_num_tokens
        limits = Limits(exported.vocab_size, exported.max_seq_len, self.memory.tokens, whole_prompt)
        return RequestBuilder(Text(tokenizer), limits, generation_config)

    def load(self) -> None:
        device = self._target.device
        with _building_on(device), compiling_kernels(self.module, self.config, device):
            self._run_passes(set(Stage) - WEIGHT_FREE_STAGES)

    def start(self) -> None:
        """Allocate the caches and capture the CUDA graphs."""
        module, device = self.module, self._target.device
        with _building_on(device):
            self.runner = Runner(module, self.config, self.memory, device)
            logits = value(module.graph.output_node().all_input_nodes[0])
            self.sampler = Sampler(self.runner.buffer.samples, logits.dtype)
            if device.type == "cuda":
                with torch.inference_mode():  # as in the engine, or Inductor would compile again
                    self.runner.warm_up()
                gc.collect()  # one is due after so much building, and would stall many steps

    def scheduler(self) -> Scheduler:
        meta = self.module.meta
        return Scheduler(self.config, self.memory.pages, meta.get("long_after"), tables_of(meta))

    def llm(self, engine: Engine, requests: RequestBuilder) -> LLM:
        return LLM(engine, requests, self.config, self.module, self.report, self.memory)

    def _run_passes(self, stages: Container[Stage]) -> None:
        with BUILDING, _building_on(self._target.device):
            self._pipeline.run(
                self.module, self._exported, self._target, self.report, stages, self._observers
            )


@contextmanager
def _building_on(device: torch.device) -> Iterator[None]:
    with on_device(device), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _fresh_graph(
    exported: Exported, config: Config, *observers: Observer
) -> tuple[GraphModule, tuple[Observer, ...]]:
    """A copy for passes to rewrite, and all who observe it. They have seen it as exported."""
    module = exported.copy_graph()
    if config.dump_dir is not None:
        observers += (Dump(config.dump_dir),)
    for observe in observers:
        observe(EXPORT, module)
    return module, observers


def choose_target(config: Config) -> Target:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if config.device == "cpu" or (config.device == "auto" and not gpus):
        return Target(torch.device("cpu"))
    index = config.device.partition(":")[2]
    if int(index or 0) >= gpus:
        raise ConfigError(f"device is {config.device}, but torch sees {gpus} GPUs")
    return Target.of(torch.device("cuda", int(index) if index else torch.cuda.current_device()))


def _choose_dtype(config: Config, target: Target, checkpoint: Checkpoint) -> torch.dtype:
    """`auto` is never float16, whose range some models' activations exceed."""
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if (target.capability or (0, 0)) < (8, 0):
        return torch.float32
    saved = (checkpoint.model or checkpoint.config).dtype or torch.float32
    if saved != torch.bfloat16:
        logger.warning("running %s weights in bfloat16; set `dtype` to choose", saved)
    return torch.bfloat16
