"""The passes and settings, from the registry: as a list for people and a schema for editors."""

import json
import linecache
import re
import textwrap
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, TypeAdapter

from autodeploy.config import Config, Layers
from autodeploy.config.compatibility import TABLE
from autodeploy.transforms import PassOptions, Pipeline

# Pydantic writes a bound under its own name if a validator comes before it.
BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


@dataclass
class Option:
    name: str
    type: str
    default: str  # in JSON, which is also YAML
    meaning: str


@dataclass
class Entry:
    name: str
    stage: str
    state: str  # on, off, required, or not in the pipeline
    doc: str
    options: list[Option]  # besides those of every pass

    def __str__(self) -> str:
        body = "\n".join([self.doc, *(["", *map(describe, self.options)] if self.options else [])])
        return f"{self.name}  [{self.stage}, {self.state}]\n{textwrap.indent(body, '    ')}"


def describe(option: Option) -> str:
    return f"{option.name}: {option.type} = {option.default}  {option.meaning}".rstrip()


def entries(pipeline: Pipeline) -> list[Entry]:
    """In running order, and then any that the pipeline does not name."""
    found = []
    for name in dict.fromkeys([*pipeline.order, *pipeline.passes]):
        entry, state = pipeline.passes[name], "not in the pipeline"
        if name in pipeline.order:
            state = "required" if entry.required else "on" if pipeline.enabled(name) else "off"
        own = [
            o for o in options(entry.options, entry.file) if o.name not in PassOptions.model_fields
        ]
        found.append(Entry(name, entry.stage.name.lower(), state, entry.doc, own))
    return found


def options(model: type[BaseModel] = PassOptions, file: str = "") -> list[Option]:
    """An option's meaning is its description, or else the comment on its line of `file`."""
    source, found = "".join(linecache.getlines(file)), []
    for name, field in model.model_fields.items():
        comment = re.search(rf"^    {name}: (?:.*\n    [ \])])*.*  # (.*)", source, re.MULTILINE)
        meaning = field.description or (comment[1][0].upper() + comment[1][1:] if comment else "")
        annotation: Any = field.annotation
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        default = "required"
        if not field.is_required():
            default = adapter.dump_json(field.get_default(call_default_factory=True)).decode()
        found.append(Option(name, _type(adapter.json_schema()), default, meaning))
    return found


def _type(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_type, schema["anyOf"]))
    return " or ".join(map(str, schema.get("enum", [schema.get("type", "any")])))


def json_schema(pipeline: Pipeline) -> dict[str, Any]:
    """The schema of one of the user's files, in which every key is optional."""
    schema = Config.model_json_schema()
    definitions = schema.setdefault("$defs", {})
    passes = {}
    for entry in entries(pipeline):
        model = pipeline.passes[entry.name].options
        own = model.model_json_schema()
        definitions |= own.pop("$defs", {})
        for option in entry.options:
            own["properties"][option.name]["description"] = option.meaning
        definitions[key := PassOptions.__name__ if model is PassOptions else entry.name] = own
        passes[entry.name] = {"$ref": f"#/$defs/{key}", "description": entry.doc}
        _as_section(own, {}, ("transforms", entry.name), definitions)
    # Any other pass may be a plugin's.
    schema["properties"]["transforms"] = {"type": ["object", "null"], "properties": passes}
    schema["properties"]["attn_backend"]["enum"].append("trtllm")
    _as_section(schema, Layers().merged | {"transforms": {}}, (), definitions)
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    text = json.dumps(header | schema | {"title": "autodeploy settings"})
    return json.loads(text, object_hook=lambda part: {BOUNDS.get(k, k): part[k] for k in part})


def _as_section(
    schema: dict[str, Any], defaults: dict[str, Any], path: tuple[str, ...], definitions: Any
) -> None:
    """Let a section be empty or partial, and hold AutoDeploy's keys."""
    schema |= {"type": ["object", "null"]}
    for key in ("required", "title", "description"):
        schema.pop(key, None)
    for name, setting in schema["properties"].items():
        setting.pop("title", None)
        if isinstance(defaults.get(name), dict) and "$ref" in setting:
            section = definitions[setting["$ref"].rpartition("/")[2]]
            _as_section(section, defaults[name], (*path, name), definitions)
        elif name in defaults:
            setting["default"] = defaults[name]
    for row in (row for row in TABLE if row.effect != "refused"):
        for *parents, key in (pattern.split(".") for pattern in row.keys.split()):
            alike = len(path) if key == "*" else 1  # only one pass takes any option
            if len(parents) == len(path) and parents[:alike] == list(path[:alike]):
                about = {"description": f"AutoDeploy's key, {row.effect} here: {row.text}"}
                schema.setdefault("patternProperties", {})[f"^{key.replace('*', '.*')}$"] = about
