"""`autodeploy explain`, `verify`, `profile` and `passes`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from pydantic import BaseModel

import autodeploy
from autodeploy.cli.options import Assignments, Files, Model, is_bare_config, sources
from autodeploy.config import Layers
from autodeploy.debug.gpus import GPUS
from autodeploy.errors import ConfigError


def _writable(path: Path | None) -> Path | None:
    """Checked first, so that a typo does not cost a whole run."""
    if path is not None and not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}")
    return path


def _output(description: str) -> typer.models.OptionInfo:
    return typer.Option(
        metavar="FILE", help=description, dir_okay=False, writable=True, callback=_writable
    )


Json = Annotated[bool, typer.Option("--json", help="Print JSON, not text.")]
Html = Annotated[Path | None, _output("Also write one self-contained page.")]
LayerLimit = Annotated[
    int | None, typer.Option("--layers", min=1, help="Keep only the model's first layers.")
]


def explain(
    model: Model,
    gpu: Annotated[
        str | None,
        typer.Option(
            help=f"Plan for a card that is not here: {', '.join(GPUS)}, or a compute capability "
            "and GiB, such as 9.0:80."
        ),
    ] = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="List the graph after each pass, with diffs.")
    ] = None,
    html: Html = None,
    as_json: Json = False,
    config: Files = None,
    assignments: Assignments = None,
) -> None:
    """Show what each pass matched and declined, the kernels and the memory. Needs no weights."""
    layers = [*sources(config, assignments), {"dump_dir": dump} if dump else {}]
    result = autodeploy.explain(model, layers, gpu=gpu)
    _show(result, as_json)
    if html:
        _write(html, result.html())


def verify(
    model: Model,
    layers: LayerLimit = None,
    prompt_tokens: Annotated[int, typer.Option(min=2, help="The longest prompt's length.")] = 96,
    tolerance: Annotated[float, typer.Option(help="For each logprob, in float32.")] = 1e-3,
    as_json: Json = False,
    config: Files = None,
    assignments: Assignments = None,
) -> None:
    """Compare the engine with transformers. If they differ, name the pass and node, and exit 1."""
    from transformers.utils import logging  # it is slow to import

    logging.set_verbosity_error()  # or it lists every tensor of the layers that are left out
    logging.disable_progress_bar()
    result = autodeploy.verify(
        model, sources(config, assignments), layers=layers, prompt_tokens=prompt_tokens,
        tolerance=tolerance,
    )  # fmt: skip
    _show(result, as_json)
    if not result.passed:
        raise typer.Exit(1)


def profile(
    model: Model,
    batch: Annotated[int, typer.Option(min=1, help="Sequences in the step.")] = 1,
    context: Annotated[int, typer.Option(min=1, help="Tokens in each prompt.")] = 128,
    prefill: Annotated[
        bool, typer.Option("--prefill", help="Time the prompts, not a decode.")
    ] = False,
    ablate: Annotated[
        bool, typer.Option("--ablate", help="Also time it without each pass.")
    ] = False,
    layers: LayerLimit = None,
    trace: Annotated[Path | None, _output("Write one step as a trace for Perfetto.")] = None,
    html: Html = None,
    as_json: Json = False,
    config: Files = None,
    assignments: Assignments = None,
) -> None:
    """Time each op of a step, with its bandwidth. A bare config gets random weights."""
    result = autodeploy.profile(
        model, [{"skip_loading_weights": is_bare_config(model)}, *sources(config, assignments)],
        batch=batch, context=context, prefill=prefill, ablate=ablate, layers=layers,
    )  # fmt: skip
    _show(result, as_json)
    if trace:
        _write(trace, json.dumps(result.trace))
    if html:
        _write(html, result.html())


def passes(
    schema: Annotated[
        bool, typer.Option("--schema", help="Print the JSON Schema of the settings instead.")
    ] = False,
    as_json: Json = False,
    config: Files = None,
    assignments: Assignments = None,
) -> None:
    """List every pass in running order, with its options. Plugins are included."""
    from autodeploy.debug import catalogue  # it imports torch
    from autodeploy.transforms import Pipeline

    pipeline = Pipeline(Layers(sources(config, assignments)))
    if schema:
        print(json.dumps(catalogue.json_schema(pipeline), indent=2))
    elif as_json:
        print(json.dumps([asdict(entry) for entry in catalogue.entries(pipeline)], indent=2))
    else:
        common = "\n    ".join(["Every pass takes", *map(catalogue.describe, catalogue.options())])
        print(*catalogue.entries(pipeline), common, sep="\n\n")


def _show(result: BaseModel, as_json: bool) -> None:
    print(result.model_dump_json(indent=2) if as_json else result)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error
