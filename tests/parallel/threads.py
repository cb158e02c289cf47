"""Ranks as threads of this process. They use gloo as processes do, and share one export."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
import torch.distributed as dist

from autodeploy.config import Layers
from autodeploy.parallel.group import Group
from autodeploy.parallel.lockstep import Leader, follow
from autodeploy.ranks import build_share
from autodeploy.transforms import Pipeline
from tests.models import SMALL


def build_shares(exported, pipelines, device="cpu"):
    store, size = dist.HashStore(), len(pipelines)

    def build(rank):
        group = Group(store, rank, size, torch.device(device), loopback=True)
        try:
            return group, build_share(exported, pipelines[rank], group)
        except Exception:
            group.close()
            raise

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(build, range(size)))


@contextmanager
def on_ranks(exporter, size, tokenizer=None, device="cpu", **settings):
    """The model that rank 0 serves, and every rank's share."""
    pipeline = Pipeline(Layers(SMALL, {"world_size": size} | settings))
    (group, first), *others = ranks = build_shares(exporter.exported, [pipeline] * size, device)
    requests = first.requests(tokenizer, exporter.checkpoint.generation_config)
    with ThreadPoolExecutor(size) as pool:
        following = [pool.submit(follow, own, share.runner) for own, share in others]
        engine = Leader(first.scheduler(), first.runner, first.sampler, group)
        with first.llm(engine, requests) as llm:
            yield llm, [share for _, share in ranks]
        for rank in following:
            rank.result()
