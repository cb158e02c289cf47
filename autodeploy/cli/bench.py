"""`autodeploy bench`."""

import json
from typing import Annotated

import typer

from autodeploy.bench.workloads import WORKLOADS
from autodeploy.cli.options import Assignments, Files, Model, deploy, is_bare_config
from autodeploy.errors import ConfigError


def bench(
    model: Model,
    only: Annotated[
        list[str] | None, typer.Option(help=f"Run one of {', '.join(WORKLOADS)}. May be repeated.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    config: Files = None,
    assignments: Assignments = None,
) -> None:
    """Time decode, first-token latency and throughput. A bare config gets random weights."""
    if unknown := set(only or ()) - WORKLOADS.keys():
        raise ConfigError(f"no workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    base = {"max_seq_len": 9216, "skip_loading_weights": is_bare_config(model)}
    with deploy(model, config, assignments, base) as llm:
        from autodeploy.bench.run import format_results, run_benchmark  # it imports torch

        results = run_benchmark(llm, only or WORKLOADS)
    print(json.dumps(results, indent=2) if as_json else format_results(results))
