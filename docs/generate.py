"""Write the files that come from the registry and the schema: `python docs/generate.py`."""

import json
import re
from itertools import groupby
from pathlib import Path

from autodeploy.config import Layers
from autodeploy.config.compatibility import TABLE, Row
from autodeploy.debug import catalogue
from autodeploy.transforms import Pipeline

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- docs/generate.py writes this page. -->"

PASSES = """\
# Pass reference

The passes in running order, as `autodeploy passes` lists them. Each takes these options under
`transforms`, and any that is not required can be switched off.
"""

AUTODEPLOY = """\
# Files written for NVIDIA's AutoDeploy

Pass such a file to `--config` as it is. Settings and passes that have the same name here, such as
`max_seq_len`, `attn_backend`, `kv_cache_config` and `fuse_gemms`, have the same meaning. The other
keys are below, where `*` stands for any text. A key that is in neither group is an error.

| Effect | Meaning |
|---|---|
| renamed | It sets our key, unless it is null or 0, or the file sets ours too |
| accepted | It changes nothing. If values are listed, any other is an error |
| ignored | It changes nothing, and a warning says what does its job |
| refused | An error says what does its job |
"""


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def options_table(options: list[catalogue.Option]) -> str:
    rows = [[f"`{o.name}`", o.type, f"`{o.default}`", o.meaning] for o in options]
    return markdown_table(["Option", "Type", "Default", "Meaning"], rows)


def pass_reference(pipeline: Pipeline) -> str:
    parts = [PASSES, options_table(catalogue.options())]
    for stage, entries in groupby(catalogue.entries(pipeline), lambda entry: entry.stage):
        parts.append(f"## {stage}\n")
        for entry in entries:
            state = {"on": "", "off": " (off by default)", "required": " (required)"}[entry.state]
            parts.append(f"### `{entry.name}`{state}\n")
            for paragraph in entry.doc.split("\n\n"):
                is_code = re.search(r"->|\S  +\S", paragraph)
                parts.append(f"```text\n{paragraph}\n```\n" if is_code else f"{paragraph}\n")
            parts += [options_table(entry.options)] if entry.options else []
    return "\n".join(parts)


def autodeploy_files(pipeline: Pipeline) -> str:
    def cells(row: Row) -> list[str]:
        foreign = [key for key in row.keys.split() if not pipeline.has(key.split("."))]
        values = f": {', '.join(f'`{value}`' for value in row.values)}" if row.values else ""
        text = f"`{row.text}`" if row.effect == "renamed" else row.text
        return [", ".join(f"`{key}`" for key in foreign), row.effect + values, text]

    rows = [row for row in map(cells, TABLE) if row[0]]
    return f"{AUTODEPLOY}\n{markdown_table(['Key', 'Effect', 'Here'], rows)}"


def generated_files() -> dict[Path, str]:
    pipeline = Pipeline(Layers())
    schema = json.dumps(catalogue.json_schema(pipeline), indent=2, sort_keys=True)
    return {
        ROOT / "docs/pass-reference.md": f"{NOTICE}\n{pass_reference(pipeline)}",
        ROOT / "docs/autodeploy-files.md": f"{NOTICE}\n{autodeploy_files(pipeline)}",
        ROOT / "autodeploy/config/schema.json": f"{schema}\n",
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
