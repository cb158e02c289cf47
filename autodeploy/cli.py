"""The `autodeploy` command. Results go to stdout, and everything else to stderr."""

import json
import logging
import os
import sys
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import autodeploy
from autodeploy.bench.workloads import WORKLOADS
from autodeploy.config import parse_assignment
from autodeploy.errors import AutoDeployError, ConfigError, RequestError
from autodeploy.outputs import CompletionOutput
from autodeploy.sampling_params import SamplingParams

if TYPE_CHECKING:
    from autodeploy.llm import LLM

app = typer.Typer(
    help="Compile an unmodified Hugging Face model for fast inference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face id or a folder.")]
Files = Annotated[
    list[Path] | None,
    typer.Option("--config", metavar="FILE", help="A YAML file of settings. Later files win."),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting, such as max_seq_len=4096."),
]
MaxTokens = Annotated[int | None, typer.Option(help="The most new tokens in an answer.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy.")]
TopK = Annotated[int | None, typer.Option(help="Draw among this many of the likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Draw among the tokens that hold this mass.")]
Seed = Annotated[int | None, typer.Option(help="Make sampling repeatable.")]


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="Text, or - to read stdin.")],
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the answer at this text.")] = None,
    report: Annotated[bool, typer.Option("--report", help="Print what each pass did.")] = False,
    config: Files = None,
    assignments: Assignments = None,
) -> None:
    """Continue a prompt."""
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed,
        stop=stop,
    )  # fmt: skip
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if not prompt:
        raise RequestError("the prompt is empty")
    with _deploy(model, config, assignments) as llm:
        if report:
            print(llm.report, file=sys.stderr)
        _show(llm.stream(prompt, params))


@app.command()
def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: MaxTokens = 1024,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    config: Files = None,
    assignments: Assignments = None,
) -> None:
    """Talk with a model, one line a turn. Ctrl-C stops an answer, and Ctrl-D leaves."""
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    messages = [{"role": "system", "content": system}] if system else []
    interactive = sys.stdin.isatty()
    with _deploy(model, config, assignments) as llm:
        llm.chat_prompt([{"role": "user", "content": "Hello"}])  # fail now if there is no template
        while (line := _read_line("> " if interactive else "")) is not None:
            turn = [*messages, {"role": "user", "content": line}]
            try:
                answer = _show(llm.stream(llm.chat_prompt(turn), params))
                messages = [*turn, {"role": "assistant", "content": answer}]
            except (RequestError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                print(f"\n{str(error) or 'stopped'}; that turn is forgotten", file=sys.stderr)


@app.command()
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
    from autodeploy.bench.run import format_results, run_benchmark  # it imports torch

    no_weights = os.path.isdir(model) and not any(Path(model).glob("*.safetensors*"))
    base = {"max_seq_len": 9216, "skip_loading_weights": no_weights}
    with _deploy(model, config, assignments, base) as llm:
        results = run_benchmark(llm, only or WORKLOADS)
    print(json.dumps(results, indent=2) if as_json else format_results(results))


def _deploy(
    model: str,
    files: list[Path] | None,
    assignments: list[str] | None,
    base: Mapping[str, Any] | None = None,
) -> "LLM":
    overrides = [parse_assignment(assignment) for assignment in assignments or ()]
    return autodeploy.auto_deploy(model, [base or {}, *(files or ()), *overrides])


def _read_line(prompt: str) -> str | None:
    try:
        while not (line := input(prompt)).strip():
            pass
    except EOFError:
        return None
    return line


def _show(pieces: Generator[CompletionOutput, None, None]) -> str:
    texts = []
    with closing(pieces):
        for piece in pieces:
            print(piece.text, end="", flush=True)
            texts.append(piece.text)
    print()
    return "".join(texts)


def main() -> None:
    logger = logging.getLogger("autodeploy")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="autodeploy")
    except AutoDeployError as error:
        sys.exit(f"{type(error).__name__}: {error}")
