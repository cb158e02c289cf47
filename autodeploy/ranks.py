"""`auto_deploy` with several ranks: each builds its own share, and rank 0 serves."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from autodeploy.config import Layers
from autodeploy.custom_ops.registry import Target
from autodeploy.deploy import BUILDING, Build, Deployment, Model, choose_target
from autodeploy.errors import AutoDeployError, ConfigError
from autodeploy.export import Exported
from autodeploy.llm import LLM
from autodeploy.parallel.group import Group
from autodeploy.parallel.lockstep import Leader, check_agreement, connect, follow
from autodeploy.parallel.workers import Workers, store_in
from autodeploy.runtime.memory import available_memory
from autodeploy.transforms import Pipeline

logger = logging.getLogger("autodeploy")


def deploy_ranks(model: Model, layers: Layers, pipeline: Pipeline, tokenizer: Any) -> LLM:
    size, launched = pipeline.config.world_size, int(os.environ.get("WORLD_SIZE", 1))
    if not dist.is_torchelastic_launched() or launched == 1:
        return _with_workers(model, layers, pipeline, tokenizer)
    if launched != size:
        raise ConfigError(f"world_size is {size}, but torchrun has started {launched} ranks")
    place = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    pipeline = _for_rank(pipeline, *place)
    store, rank, _ = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = dist.PrefixStore(f"autodeploy/{attempt}", store)
    # Connected first, since nothing else would tell of a rank that dies on another host.
    group = Group(store, rank, size, choose_target(pipeline.config).device, loopback=False)
    if rank > 0:
        group.on_failure.append(_exit_with)
        _follow(Build(model, pipeline), group)
        sys.exit(0)  # the rest of the program is for rank 0
    with _failing(group):
        build = Build(model, pipeline)
        return _lead(build, build.tokenizer(tokenizer), group)


def work(folder: Path, rank: int, fail: Callable[[BaseException], object]) -> None:
    """The life of a worker. A model object's tensors stay mapped, so it reads only its slices."""
    model, layers = torch.load(folder / "task", "cpu", weights_only=False, mmap=True)
    pipeline = Pipeline(layers)
    size = pipeline.config.world_size
    build = Build(model, _for_rank(pipeline, rank, rank, size))
    build.exported  # noqa: B018 (beside rank 0's own export)
    (folder / f"ready-{rank}").touch()
    group = Group(store_in(folder), rank, size, build.target.device, loopback=True)
    group.on_failure.append(fail)  # this thread may be waiting for the lost rank
    _follow(build, group)


def build_share(exported: Exported, pipeline: Pipeline, group: Group) -> Deployment:
    """Every rank calls it. They plan for the least memory that any has, and so plan alike."""
    available = min(group.collect(available_memory(group.device) // group.sharing))
    share = Deployment(exported, pipeline, Target.of(group.device), available, group.rank)
    check_agreement(group, share.module, share.config, share.memory)
    share.load()
    connect(group, share.module, share.report)
    group.collect("loaded")  # NCCL would not wait for a slow disk
    share.start()
    return share


def _with_workers(model: Model, layers: Layers, pipeline: Pipeline, tokenizer: Any) -> LLM:
    size = pipeline.config.world_size
    build = Build(model, _for_rank(pipeline, 0, 0, size))
    tokenizer = build.tokenizer(tokenizer)
    workers = Workers((model, layers), size, build.target.device)
    try:
        build.exported  # noqa: B018 (beside the workers' own exports)
        with _failing(group := workers.connect()):
            return _lead(build, tokenizer, group, workers)
    except BaseException:
        workers.kill()
        workers.close()
        raise


def _lead(build: Build, tokenizer: Any, group: Group, workers: Workers | None = None) -> LLM:
    with BUILDING:
        share = build_share(build.exported, build.pipeline, group)
    requests = share.requests(tokenizer, build.checkpoint.generation_config)
    engine = Leader(share.scheduler(), share.runner, share.sampler, group, workers)
    return share.llm(engine, requests)


def _follow(build: Build, group: Group) -> None:
    with _failing(group):
        follow(group, build_share(build.exported, build.pipeline, group).runner)


@contextmanager
def _failing(group: Group) -> Iterator[None]:
    """An error ends the other ranks too."""
    try:
        yield
    except RuntimeError as error:  # as a broken connection is
        raise group.fail(error) from error
    except BaseException as error:
        group.fail(error)
        raise


def _exit_with(failure: BaseException) -> NoReturn:
    logger.error("%s: %s", AutoDeployError.__name__, failure)
    os._exit(1)


def _for_rank(pipeline: Pipeline, rank: int, local_rank: int, local_size: int) -> Pipeline:
    """A host's ranks take its GPUs in order, unless `device` names one for all of them."""
    config, own = pipeline.config, dict[str, Any]({"dump_dir": None} if rank else {})
    if ":" in config.device:
        if local_rank == 0 and local_size > 1:
            logger.warning("the ranks share %s; `device: cuda` takes a GPU for each", config.device)
    elif choose_target(config).device.type == "cuda":
        if (gpus := torch.cuda.device_count()) < local_size:
            raise ConfigError(f"world_size needs {local_size} GPUs here, but torch sees {gpus}")
        own["device"] = f"cuda:{local_rank}"
    return pipeline.overridden(own)
