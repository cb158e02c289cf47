"""Compare every tiny architecture with transformers, in float32, packed and chunked.

    python -m tests.sweep [TYPE ...] [--device cuda] [--jobs N] [--write]

It fails if a model is wrong, if its cached graph differs from the traced one, or if it is refused
although docs/support.md lists it as served.
"""

import argparse
import itertools
import multiprocessing
import re
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from autodeploy import UnsupportedModelError, auto_deploy, build_graph
from autodeploy.export.stand_ins import plain_torch_functions
from autodeploy.graph.nodes import arguments, behind, is_view, op_name, origin, value
from tests.export.graphs import described, from_the_cache
from tests.models import SMALL, assert_serves
from tests.tiny import TYPES, build

TABLE = Path(__file__).parents[1] / "docs" / "support.md"
TOLERANCE = 1e-3  # of a logprob; a dropped feature moves them by tenths
FUSIONS = re.compile(r"(?:fuse|fold)_(\w+)|insert_cached_(mla|ssm|causal_conv)")

HEADER = f"""# Supported architectures

`python -m tests.sweep --write` writes this page. It saves a tiny float32 model of each type in
`tests/architectures.yaml`, serves five requests from it packed and chunked, and compares logprobs
at every position with transformers' eager, unbatched forward pass, to within {TOLERANCE}.
[Models](models.md) says what decides whether a model is served.

"Fusions" names the `fuse_*`, `fold_*` and `insert_cached_*` passes that fired. "Left to torch"
names any RMSNorm, RoPE or gated MLP that still runs as plain torch ops.
"""


class Outcome(NamedTuple):
    model_type: str
    status: str  # served, refused, WRONG, or unbuilt if transformers itself fails
    detail: str
    left: str = ""


def start_worker():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)


def judge(model_type, device):
    with tempfile.TemporaryDirectory() as folder:
        try:
            (model := build(model_type)).save_pretrained(folder)
        except Exception as error:
            return Outcome(model_type, "unbuilt", " ".join(repr(error).split())[:200])
        try:
            settings = {"device": device, "dtype": "float32", "graph_cache": f"{folder}/graphs"}
            traced = build_graph(folder, SMALL, **settings)
            with from_the_cache():
                assert described(*build_graph(folder, SMALL, **settings)) == described(*traced)
                llm = auto_deploy(folder, SMALL, **settings)
            with llm, plain_torch_functions(model):
                assert_serves(llm, model, tolerance=TOLERANCE)
                return Outcome(model_type, "served", fusions(llm), left_to_torch(llm))
        except UnsupportedModelError as error:
            cause = re.sub(r"^cannot serve | \((\S+:\d+|source unknown)\)", "", str(error))
            return Outcome(model_type, "refused", cause)
        except Exception:
            return Outcome(model_type, "WRONG", traceback.format_exc())


def fusions(llm):
    fired = (FUSIONS.match(name) for name, entry in llm.report.items() if entry.matches)
    return ", ".join(dict.fromkeys(match[match.lastindex] for match in fired if match))


def left_to_torch(llm):
    """Found by what remains in the graph, so that a pattern that never matched is seen too."""
    left = set()
    for node in llm.graph.graph.nodes:
        if is_view(node) or "implementation" in node.meta:
            continue
        name, sources = op_name(node), {op_name(source) for source in node.all_input_nodes}
        if name == "mean" and sources & {"pow", "square", "mul"}:
            factors = [op_name(factor) for factor in node.all_input_nodes[0].all_input_nodes]
            left |= {"RMSNorm"} if len(factors) == 1 and factors != ["sub"] else set()
        elif name == "view_as_complex" or (name in ("cat", "stack") and "neg" in sources):
            left.add("RoPE")
        elif (name == "mul" and is_gate(node)) or (name == "gated_activation" and is_expert(node)):
            left.add("gated MLP")
    return ", ".join(sorted(left))


def is_expert(node):
    return op_name(behind(node.args[0], {"clamp", "slice"})) == "expert_linear"


def is_gate(node):
    activated = any(
        op_name(source) in ("silu", "gelu", "pow", "square")
        or (op_name(source) == "linear" and arguments(source)["activation"])
        for source in node.all_input_nodes
    )
    shapes = [value(source).shape[-1:] for source in node.all_input_nodes]
    return activated and len(shapes) == 2 and "mlp" in origin(node).module


def summary(outcomes):
    served = [outcome for outcome in outcomes if outcome.status == "served"]
    return (
        f"With transformers {transformers.__version__}, {len(served)} of {len(outcomes)} types are "
        f"served. {sum(not outcome.left for outcome in served)} of those leave nothing to torch."
    )


def table(outcomes):
    lines = [HEADER, summary(outcomes), "", "## Served", ""]
    lines += ["| Type | Fusions | Left to torch |", "|---|---|---|"]
    lines += [
        f"| {o.model_type} | {o.detail} | {o.left} |" for o in outcomes if o.status == "served"
    ]
    lines += ["", "## Refused", "", "| Type | Cause |", "|---|---|"]
    lines += [f"| {o.model_type} | {o.detail} |" for o in outcomes if o.status == "refused"]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", metavar="TYPE", help="all of them by default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--write", action="store_true", help="rewrite docs/support.md")
    options = parser.parse_args()
    if unknown := set(options.types) - TYPES.keys():
        parser.error(f"tests/architectures.yaml has no type {min(unknown)}")
    if options.write and options.types:
        parser.error("--write needs every type")

    outcomes = []
    with ProcessPoolExecutor(
        options.jobs, multiprocessing.get_context("spawn"), start_worker
    ) as pool:
        for outcome in pool.map(judge, options.types or TYPES, itertools.repeat(options.device)):
            left = f" (left to torch: {outcome.left})" if outcome.left else ""
            print(f"{outcome.model_type}: {outcome.status}: {outcome.detail}{left}", flush=True)
            outcomes.append(outcome)
    print(summary(outcomes))

    if options.write and all(outcome.status in ("served", "refused") for outcome in outcomes):
        TABLE.write_text(table(outcomes))
    promised = TABLE.read_text().partition("## Refused")[0]
    failed = [
        name
        for name, status, *_ in outcomes
        if status != "served" and (status != "refused" or f"| {name} |" in promised)
    ]
    sys.exit(f"wrong, or no longer served: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
