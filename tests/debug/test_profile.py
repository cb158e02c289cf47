import itertools
import json

import pytest

from autodeploy import ConfigError, profile
from autodeploy.debug import profiling
from autodeploy.debug.timeline import WHOLE_STEP, Span, attribute

FLOAT = 4


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(profiling, "ROUND_SECONDS", 0.001)


def find(ops, op, module):
    (found,) = (entry for entry in ops if entry.op == op and module in entry.module)
    return found


def test_ops_with_the_bytes_that_they_move(saved):
    result = profile(saved(), device="cpu", batch=3, context=20)
    assert result.step_ms > 0 and sum(op.share for op in result.ops) == pytest.approx(1)
    down = find(result.ops, "linear", "down_proj")
    assert (down.calls, down.nbytes) == (2, 2 * FLOAT * (64 * 96 + 3 * 96 + 3 * 64))
    assert down.gb_per_second == pytest.approx(down.nbytes / down.ms / 1e6)
    assert find(result.ops, "embedding", "embed_tokens").nbytes == 2 * FLOAT * 3 * 64
    cached, passing = 21 * 2 * 32, 64 + 32 + 32 + 2 * 16 + 64  # Q, K, V, cos and sin, the result
    assert find(result.ops, "paged_attention", "").nbytes == 2 * 3 * FLOAT * (cached + passing)


def test_only_the_chosen_experts_count(saved):
    one, many = (
        find(profile(saved("mixtral"), device="cpu", prefill=prefill).ops, "moe", "").nbytes
        for prefill in (False, True)
    )
    expert = 3 * 64 * 96 * FLOAT
    assert one // expert == 2 * 2 and many > 4 * expert + 2 * expert


def test_a_batch_whose_prompts_take_several_steps(saved):
    result = profile(saved(), device="cpu", batch=4, context=30, max_num_tokens=16, layers=1)
    assert find(result.ops, "linear", "down_proj").nbytes == FLOAT * (64 * 96 + 4 * 96 + 4 * 64)


def test_the_command_ablates_and_writes_a_trace(saved, run, tmp_path, monkeypatch):
    def record_steps(*given, record=profiling.record_steps):
        monkeypatch.setattr(profiling, "_step_ms", None)  # the profiler would slow it
        return record(*given)

    monkeypatch.setattr(profiling, "record_steps", record_steps)
    monkeypatch.setattr(profiling, "_step_ms", lambda llm, step: len(llm.graph.graph.nodes))
    expectation = "--set", "transforms.fold_norm.expect_matches=5"  # which ablation would break
    arguments = "profile", saved(), "--json", "--ablate", "--trace", tmp_path / "trace.json"
    result = json.loads(run(*arguments, *expectation)[1])
    timed = {entry["name"]: entry["step_ms"] for entry in result["ablations"]}
    assert timed["match_rmsnorm_pattern"] > timed["fold_rope"] > result["step_ms"]
    assert all(timed.values()) and not timed.keys() & {
        "select_kernels",
        "fuse_moe",
        "multi_stream_moe",
    }
    spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"][1:]
    assert len(spans) == sum(op["calls"] for op in result["ops"])
    assert all(a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in itertools.pairwise(spans))
    assert spans[-1]["name"] == "linear lm_head"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch": 257}, "max_batch_size"),
        ({"batch": 100, "prefill": True}, "max_num_tokens"),
        ({"context": 256}, "max_seq_len 256"),
    ],
)
def test_a_step_that_cannot_run_is_refused(saved, arguments, message):
    with pytest.raises(ConfigError, match=message):
        profile(saved(), device="cpu", **arguments)


def test_the_kernels_of_a_cuda_graph_go_to_their_nodes_without_their_waiting():
    def event(category, name, start, duration, **args):
        return {
            "ph": "X",
            "cat": category,
            "name": name,
            "ts": start,
            "dur": duration,
            "args": args,
        }

    events = [{"ph": "M", "name": "process_name"}, event("user_annotation", WHOLE_STEP, 100, 50)]
    for index, (node, kernel) in enumerate([("rows", "gather"), ("qkv", "gemv"), ("out", "gemv")]):
        events += [
            event("user_annotation", node, 10 * index, 5),
            event("cuda_driver", "cuLaunchKernelEx", 10 * index + 1, 1, correlation=index),
            event("kernel", kernel, 10 * index + 11, 1, correlation=index, stream=7),  # skewed
        ]
    events.append(event("cuda_runtime", "cudaGraphLaunch", 101, 1, correlation=9))
    replayed = [("gather", 102, 1), ("gather", 103, 2), ("gemv", 106, 10), ("gemv", 107, 13)]
    events += [event("kernel", *kernel, correlation=9, stream=7) for kernel in replayed]
    assert attribute(events) == [
        [
            Span(None, 102, 1, "gather", 7),
            Span("rows", 103, 2, "gather", 7),
            Span("qkv", 106, 10, "gemv", 7),
            Span("out", 116, 4, "gemv", 7),
        ]
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "step", [{"batch": 3}, {"prefill": True, "compile_backend": "torch-simple"}]
)
def test_on_a_gpu(saved, step):
    print(result := profile(saved("glm4_moe_lite"), **step))
    assert find(result.ops, "paged_mla_attention", "").calls == 2
    assert find(result.ops, "moe", "").ms > 0 and find(result.ops, "linear", "lm_head").ms > 0
    assert sum(op.share for op in result.ops if op.op == "other kernels") < 0.2
