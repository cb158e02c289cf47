"""When each op of a step runs, on a CPU or a GPU, and that as a trace for Perfetto."""

import bisect
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.profiler import ProfilerActivity, record_function

from autodeploy.debug.ops import backend_of
from autodeploy.graph.nodes import is_view, op_name, origin
from autodeploy.runtime.runner import Runner
from autodeploy.runtime.sequence import Work

STEPS = 7
WHOLE_STEP = "a whole step"  # no node has this name

Event = dict[str, Any]  # of a Chrome trace


class Span(NamedTuple):
    """Times are in microseconds."""

    node: str | None  # None for a kernel that no node launches
    start: float
    duration: float
    kernel: str = ""
    stream: int = 0


def record_steps(runner: Runner, batch: list[Work], device: torch.device) -> list[list[Span]]:
    if device.type == "cuda":
        return attribute(_trace_on_gpu(runner, batch))
    with runner.interpreted_by(clock := _Clock(runner.module)):
        for _ in range(STEPS):
            clock.steps.append([])
            runner.run(batch)
    return clock.steps


class _Clock(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.steps: list[list[Span]] = []

    def run_node(self, node: Node) -> Any:
        if is_view(node):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        start = time.perf_counter()
        result = self.call_function(node.target, args, kwargs)
        self.steps[-1].append(Span(node.name, start * 1e6, (time.perf_counter() - start) * 1e6))
        return result


class _Labeller(Interpreter):
    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        with record_function(node.name):
            result = super().run_node(node)
            torch.cuda.synchronize()
        return result


def _trace_on_gpu(runner: Runner, batch: list[Work]) -> list[Event]:
    """One step node by node, which shows who launches what, and then steps as deployed."""
    shape = runner.shape_for(batch)
    with torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as found:
        for _ in range(2):  # the profiler may miss its first kernels
            runner.run(batch)
        torch.cuda.synchronize()
        with runner.interpreted_by(_Labeller(runner.module)):
            runner.run_eagerly(batch, shape)
        for _ in range(STEPS):
            with record_function(WHOLE_STEP):
                runner.run(batch)
                torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        found.export_chrome_trace(path := f"{folder}/trace.json")
        return json.loads(Path(path).read_bytes())["traceEvents"]


def attribute(events: list[Event]) -> list[list[Span]]:
    """Give the kernels of each whole step to the nodes that launched their namesakes, in order.

    With dependent launch a kernel starts early and waits, so its span begins only when the kernel
    before it has ended. The spans of a stream then add up to its busy time.
    """
    events = sorted((event for event in events if event.get("ph") == "X"), key=lambda e: e["ts"])
    labels = [event for event in events if event.get("cat") == "user_annotation"]
    launches = (event for event in events if event.get("cat") in ("cuda_runtime", "cuda_driver"))
    launched = {event["args"].get("correlation"): event["ts"] for event in launches}
    owners, steps = defaultdict(list), defaultdict(list)
    for kernel in (event for event in events if event.get("cat") == "kernel"):
        when: Any = launched.get(kernel["args"].get("correlation"), kernel["ts"])
        index = bisect.bisect_right(labels, when, key=lambda label: label["ts"]) - 1
        if index < 0:
            continue
        if (label := labels[index])["name"] == WHOLE_STEP:
            steps[index].append(kernel)
        elif when <= label["ts"] + label["dur"]:
            owners[kernel["name"]].append(label["name"])
    return [_spans(kernels, owners) for kernels in steps.values()]


def _spans(kernels: list[Event], owners: dict[str, list[str]]) -> list[Span]:
    waiting = {name: list(nodes) for name, nodes in owners.items()}
    # The runner's own kernels come before the graph's, and may have namesakes in it.
    for kernel in reversed(kernels):
        nodes = waiting.get(kernel["name"])
        kernel["node"] = nodes.pop() if nodes else None
    spans, busy_until = [], defaultdict[int, float](float)
    for kernel in kernels:
        stream = kernel["args"]["stream"]
        start = max(kernel["ts"], busy_until[stream])
        busy_until[stream] = max(start, kernel["ts"] + kernel["dur"])
        spans.append(
            Span(kernel["node"], start, busy_until[stream] - start, kernel["name"], stream)
        )
    return spans


def perfetto_trace(spans: list[Span], nodes: dict[str, Node], process: str) -> dict[str, Any]:
    """One step in Chrome's trace format, with a track for each stream."""
    events: list[Event] = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": process}}]
    for span in spans:
        name, args = span.kernel, {"kernel": span.kernel} if span.kernel else {}
        if node := nodes.get(span.node or ""):
            name, place = f"{op_name(node)} {origin(node).module}", origin(node)._asdict()
            args |= {"node": node.name, "backend": backend_of(node), **place}
        times = {"ts": span.start - spans[0].start, "dur": span.duration}
        events.append(
            {"ph": "X", "name": name, "pid": 1, "tid": span.stream, **times, "args": args}
        )
    return {"traceEvents": events, "displayTimeUnit": "ns"}
