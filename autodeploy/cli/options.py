"""What every command that loads a model takes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import autodeploy
from autodeploy.config import parse_assignment

if TYPE_CHECKING:
    from autodeploy.llm import LLM

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face id or a folder.")]
Files = Annotated[
    list[Path] | None,
    typer.Option("--config", metavar="FILE", help="A YAML file of settings. Later files win."),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting, such as max_seq_len=4096."),
]


def deploy(
    model: str,
    files: list[Path] | None,
    assignments: list[str] | None,
    base: Mapping[str, Any] | None = None,
) -> "LLM":
    return autodeploy.auto_deploy(model, [base or {}, *sources(files, assignments)])


def sources(files: list[Path] | None, assignments: list[str] | None) -> list[Any]:
    return [*(files or ()), *map(parse_assignment, assignments or ())]


def is_bare_config(model: str) -> bool:
    return os.path.isdir(model) and not any(Path(model).glob("*.safetensors*"))
