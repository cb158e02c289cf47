"""The `autodeploy` command. Results go to stdout, and everything else to stderr."""

import logging
import sys

import typer

from autodeploy.cli.bench import bench
from autodeploy.cli.debug import explain, passes, profile, verify
from autodeploy.cli.serve import serve
from autodeploy.cli.text import chat, generate
from autodeploy.errors import AutoDeployError

app = typer.Typer(
    help="Compile an unmodified Hugging Face model for fast inference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, serve, explain, verify, profile, bench, passes):
    app.command()(command)


def main() -> None:
    logger = logging.getLogger("autodeploy")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="autodeploy")
    except AutoDeployError as error:
        sys.exit(f"{type(error).__name__}: {error}")
