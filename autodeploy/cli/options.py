"""What every command that loads a model takes."""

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
    overrides = [parse_assignment(assignment) for assignment in assignments or ()]
    return autodeploy.auto_deploy(model, [base or {}, *(files or ()), *overrides])
