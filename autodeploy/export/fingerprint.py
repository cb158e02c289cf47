"""A digest of everything that shapes a model's graph.

It is taken from the objects in memory, since files say nothing of what a program has patched or
registered. From its roots it follows attributes, and every name that code mentions. Reaching more
than tracing would can only cause a miss.
"""

import collections
import functools
import gc
import hashlib
import math
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from autodeploy.checkpoint.recipes import Constant
from autodeploy.custom_ops.registry import OPS

# Code that models are written in, wherever it is installed.
MODELLING = re.compile(r"(autodeploy|transformers|torch\.nn\.(modules|functional))\b")
# Their functions count, but not what those use: it is full of the process's own state.
FOUNDATIONS = {*sys.stdlib_module_names, "huggingface_hub", "numpy", "sympy", "torch", "tqdm"}
FOUNDATIONS -= {"unittest"}  # mocks
OPERATIONS = (math, nn, torch, torch.linalg, torch.special)  # whose functions a program may replace
INSTALLED = re.compile(r"\b(site|dist)-packages\b")

IGNORED = (
    "loss_function",  # it needs labels, and leads to many packages
    "_load_state_dict_pre_hooks",  # they are numbered across all models, and never run
    "_original_object_hash",  # transformers gives these three new values in each process
    "SESSION_ID",
    "PACKAGE_DISTRIBUTION_MAPPING",
)

CODE_FIELDS = (
    "code", "exceptiontable", "flags", "argcount", "posonlyargcount", "kwonlyargcount",
    "names", "varnames", "freevars", "cellvars", "name", "filename", "firstlineno", "linetable",
)  # fmt: skip
SCALARS = (type(None), bool, int, float, complex, str, bytes)
WRAPPERS = (
    list, tuple, collections.deque, property, classmethod, staticmethod, functools.partial,
    types.CellType, types.MethodType, types.MappingProxyType,
)  # fmt: skip


class UnknownCodeError(Exception):
    """The model reaches remote code or the user's own, which may depend on anything."""


def fingerprint(*roots: object) -> str:
    modes = torch.get_default_dtype(), torch.get_default_device(), torch.cuda.is_available()
    digest = hashlib.sha256(repr((_installation(), modes)).encode())
    for description in _Walk((*roots, Tensor)):
        digest.update(ascii(description).encode())
    return digest.hexdigest()


@functools.cache
def _installation() -> list[object]:
    """Which packages there are, and the state of sources that the walk does not reach."""
    found: list[object] = [sys.version]
    for folder in filter(os.path.isdir, sys.path):
        found += sorted(name for name in os.listdir(folder) if name.endswith("-info"))
    for package in (torch, transformers, sys.modules["autodeploy"]):
        for folder, inner, names in os.walk(package.__path__[0]):
            inner[:] = sorted(set(inner) - {"__pycache__", "include"})
            stats = (os.stat(f"{folder}/{name}") for name in sorted(names) if name.endswith(".py"))
            found += [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    return found


class _Walk:
    """Describes each object once. Descriptions refer to other objects by number."""

    def __init__(self, roots: object) -> None:
        self._found: list[Any] = [roots]
        self._numbers = {id(OPS): -1}  # plugins add to it, but export calls none of their ops
        self._names = {"forward"}
        self._environment = {name: text for name, text in os.environ.items() if name.isupper()}
        self._unread: list[dict[str, Any]] = []  # members of classes that no code has named yet

    def __iter__(self) -> Iterator[object]:
        for count, thing in enumerate(self._found, 1):
            yield self._refer(self._contents(thing))
            for members in self._unread if count == len(self._found) else ():
                named = sorted(members.keys() & self._names)
                yield [(name, self._refer(members.pop(name))) for name in named]

    def _refer(self, x: Any) -> object:
        if type(x) in SCALARS:
            return x
        if type(x) is tuple:
            return tuple(map(self._refer, x))
        if id(x) not in self._numbers:
            self._numbers[id(x)] = len(self._found)
            self._found.append(x)
        return [self._numbers[id(x)]]

    def _contents(self, x: Any) -> Any:
        kind = type(x)  # `isinstance` would wake lazy objects
        if issubclass(kind, type):
            return self._class(x)
        if kind is types.FunctionType:
            return self._function(x)
        if issubclass(kind, types.ModuleType):
            return x.__name__
        if issubclass(kind, Tensor):
            data = b"" if kind is FakeTensor or x.is_meta else Constant.of("", x).data
            return tuple(x.shape), x.dtype, hashlib.sha256(data).digest()
        if kind is np.ndarray:
            return x.shape, x.dtype, x.tobytes()
        if issubclass(kind, set | frozenset):
            return tuple(sorted(x, key=repr))
        attributes = _items(dict(getattr(x, "__dict__", {})))
        if issubclass(kind, dict):
            return kind, attributes, _items(x)
        if issubclass(kind, (nn.Module, types.SimpleNamespace)):
            return kind, attributes
        if issubclass(kind, WRAPPERS) or _is_followed(_module_of(kind)):
            return kind, attributes, tuple(gc.get_referents(x))
        return re.sub(" at 0x[0-9a-fA-F]+", "", repr(x)), dict(attributes).get("__wrapped__")

    def _class(self, kind: type) -> object:
        if kind is Tensor or _is_followed(_module_of(kind)):
            members = dict(vars(kind))
            if issubclass(kind, nn.Module):
                members.pop("__init__", None)  # what it did is in the skeleton
            self._names |= {n for n in members if n.startswith("__") and callable(members[n])}
            self._unread.append(members)
        return kind.__module__, kind.__qualname__, kind.__bases__

    def _function(self, f: types.FunctionType) -> object:
        own = _digest(f.__code__), f.__defaults__, f.__kwdefaults__, f.__closure__
        if not _is_followed(f.__globals__):
            return own
        names = sorted(_names(f.__code__).difference(IGNORED))
        self._names.update(names)
        spaces: list[Mapping[str, Any]] = [f.__globals__, self._environment]
        used = []
        for space in spaces:
            for name in filter(space.__contains__, names):
                used.append((name, space[name]))
                if _is_entered(space[name]) and all(vars(space[name]) is not s for s in spaces):
                    spaces.append(vars(space[name]))
        return own, tuple(used)


def _items(x: dict[Any, Any]) -> tuple[tuple[Any, Any], ...]:
    return tuple((k, v) for k, v in dict.items(x) if type(k) is not str or k not in IGNORED)


def _digest(constant: object) -> str:
    """For code and its constants. `marshal` would depend on reference counts."""
    if isinstance(constant, types.CodeType):
        fields = ascii([getattr(constant, f"co_{field}") for field in CODE_FIELDS])
        return hashlib.sha256((fields + _digest(constant.co_consts)).encode()).hexdigest()
    if isinstance(constant, tuple):
        return f"({','.join(map(_digest, constant))})"
    if isinstance(constant, frozenset):
        return f"{{{','.join(sorted(map(_digest, constant)))}}}"
    return ascii(constant)


def _names(code: types.CodeType) -> set[str]:
    """Strings count too, for `getattr` and the environment."""
    inner = (_names(c) for c in code.co_consts if isinstance(c, types.CodeType))
    strings = (c for c in code.co_consts if isinstance(c, str) and c.isidentifier())
    return {*code.co_names, *strings}.union(*inner)


def _module_of(kind: type) -> Mapping[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


def _is_entered(x: object) -> bool:
    return issubclass(type(x), types.ModuleType) and (x in OPERATIONS or _is_followed(vars(x)))


def _is_followed(module: Mapping[str, Any]) -> bool:
    name, file = module.get("__name__", ""), module.get("__file__")
    if MODELLING.match(name):
        return True
    if name.partition(".")[0] in FOUNDATIONS:
        return False
    if name == "__main__" or (file and not INSTALLED.search(file)):
        raise UnknownCodeError(f"the model uses code from {file or name}")
    return True
