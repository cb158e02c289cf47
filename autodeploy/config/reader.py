"""Reading YAML."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from autodeploy.errors import ConfigError


class _Loader(yaml.SafeLoader):
    """PyYAML's safe loader, except that a key given twice is an error and `1e-5` is a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 reads `0512` as octal and `1:30` as base 60, which nobody means here."""
    if ":" in node.value:
        return node.value
    return int(node.value) if node.value.isdigit() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, (error.context, error.problem)))
        # A key with a bad colon is found wanting only on the next line.
        on_key = error.context == "while scanning a simple key"
        if (mark := error.context_mark if on_key else error.problem_mark) and mark.buffer:
            typed = mark.buffer.splitlines()[mark.line].strip(" \0")  # `repr` shows odd spaces
            origin, cause = f"{origin}, line {mark.line + 1}", f"{cause}, in {typed!r:.80}"
        raise ConfigError(f"{origin}: {cause}") from error
    except ValueError as error:  # such as a date with no such month
        raise ConfigError(f"{origin} has a value that cannot be read: {error}") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{origin} is not YAML text in UTF-8: {error}") from error


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}") from error
    if not isinstance(settings, dict | None):
        raise ConfigError(f"{path} must hold `key: value` lines, not a {type(settings).__name__}")
    return settings or {}
