"""Rank 0 alone schedules and samples. The others run the steps that it sends them."""

from array import array
from typing import Any, cast

import torch
from torch.fx import GraphModule

from autodeploy.config import Config
from autodeploy.custom_ops.collectives import COLLECTIVES
from autodeploy.errors import AutoDeployError, ConfigError
from autodeploy.graph.nodes import op_name
from autodeploy.parallel.group import Group
from autodeploy.parallel.workers import Workers
from autodeploy.runtime.engine import Engine
from autodeploy.runtime.memory import MemoryPlan
from autodeploy.runtime.runner import Runner
from autodeploy.runtime.sampler import Sampler, Samples
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.runtime.sequence import Sequence, Work
from autodeploy.runtime.transfer import on_device
from autodeploy.transforms import Report

OWN_SETTINGS = {"device", "dump_dir", "graph_cache", "plugins"}  # the others must agree
UNSENT = {"tokens", "sampling", "grammar", "page_hashes", "unscored"}  # no runner reads them whole


def check_agreement(group: Group, module: GraphModule, config: Config, memory: MemoryPlan) -> None:
    """Refuse ranks whose steps would differ, before any weights load."""
    ops = [op_name(node) for node in module.graph.nodes if node.op == "call_function"]
    own = config.model_dump(exclude=OWN_SETTINGS) | {"graph": ops, "memory plan": memory}
    first, *others = group.collect(own)
    for rank, other in enumerate(others, 1):
        if different := [key for key in first if first[key] != other.get(key)]:
            raise ConfigError(f"ranks 0 and {rank} differ in their {different[0]}")


def connect(group: Group, module: GraphModule, report: Report) -> None:
    """Make the graph's collectives those of `group`."""
    graph = module.graph
    for node in [node for node in graph.nodes if node.target in COLLECTIVES]:
        with graph.inserting_before(node):
            bound = graph.call_function(getattr(group, op_name(node)), node.args)
        node.replace_all_uses_with(bound, propagate_meta=True)
        graph.erase_node(node)
    module.recompile()
    if module.meta["cuda_graphs"] and not group.capturable:
        module.meta["cuda_graphs"] = False
        report["compile_model"].notes.append("no CUDA graphs: ranks that share a GPU use gloo")


class Leader(Engine):
    """Rank 0's engine."""

    def __init__(
        self, scheduler: Scheduler, runner: Runner, sampler: Sampler, group: Group,
        workers: Workers | None = None,
    ) -> None:  # fmt: skip
        """`workers` are the other ranks' processes, if this one started them."""
        self.group, self._own_runner, self._workers = group, runner, workers
        super().__init__(scheduler, cast(Runner, _AllRunners(group, runner)), sampler, group.device)
        group.on_failure.append(lambda failure: self._commands.put(self._check))
        self._commands.put(self._check)

    def close(self) -> None:
        super().close()
        if self._workers:
            self._workers.restore_threads()

    def _serve(self) -> None:
        super()._serve()
        try:
            if self.group.failure is None:
                self.group.tell(None)
        except Exception as error:
            self.group.fail(error)
        _leave(self.group, self._own_runner)
        if self._workers:
            self._workers.close()

    def _collect(self, batch: list[Work], samples: Samples) -> None:
        samples.wait()
        self._check()  # an aborted collective leaves wrong logits
        super()._collect(batch, samples)

    def _check(self) -> None:
        if self.group.failure is not None:
            raise AutoDeployError(str(self.group.failure))


class _AllRunners:
    """Stands for rank 0's runner, and has the other ranks run each step too."""

    def __init__(self, group: Group, runner: Runner) -> None:
        self._group, self._runner = group, runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def run(self, batch: list[Work]) -> torch.Tensor:
        try:
            self._group.tell([_packed(work) for work in batch])
            return _run(self._group, self._runner, batch)
        except Exception as error:
            raise self._group.fail(error) from error


def follow(group: Group, runner: Runner) -> None:
    """Run rank 0's steps until it closes."""
    with torch.inference_mode(), on_device(group.device):
        while (rows := group.tell()) is not None:
            _run(group, runner, [_unpacked(*row) for row in rows])
    _leave(group, runner)


def _run(group: Group, runner: Runner, batch: list[Work]) -> torch.Tensor:
    if any(work.sequence.in_flight for work in batch):  # tokens that only rank 0's device knows
        group.broadcast(runner.buffer.samples)
    return runner.run(batch)


def _leave(group: Group, runner: Runner) -> None:
    runner.graphs = {}  # NCCL cannot end while they exist
    group.close()


class _StepTokens:
    """Stands for a sequence's tokens, of which a step reads only its own and their number."""

    def __init__(self, own: "array[int]", length: int) -> None:
        self._own, self._length = own, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> "array[int]":
        return self._own


def _packed(work: Work) -> tuple[Any, ...]:
    sequence = work.sequence
    fields = {name: field for name, field in vars(sequence).items() if name not in UNSENT}
    return fields, sequence.tokens[work.start : work.end], len(sequence.tokens), *work[1:]


def _unpacked(fields: dict[str, Any], tokens: "array[int]", length: int, *rest: Any) -> Work:
    sequence = object.__new__(Sequence)
    vars(sequence).update(fields, tokens=_StepTokens(tokens, length))
    return Work(sequence, *rest)
