"""`autodeploy generate` and `autodeploy chat`."""

import sys
from collections.abc import Generator
from contextlib import closing
from typing import Annotated

import typer

from autodeploy.cli.options import Assignments, Files, Model, deploy
from autodeploy.errors import RequestError
from autodeploy.outputs import CompletionOutput
from autodeploy.sampling_params import SamplingParams

MaxTokens = Annotated[int | None, typer.Option(help="The most new tokens in an answer.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy.")]
TopK = Annotated[int | None, typer.Option(help="Draw among this many of the likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Draw among the tokens that hold this mass.")]
Seed = Annotated[int | None, typer.Option(help="Make sampling repeatable.")]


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
    with deploy(model, config, assignments) as llm:
        if report:
            print(llm.report, file=sys.stderr)
        _show(llm.stream(prompt, params))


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
    with deploy(model, config, assignments) as llm:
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
