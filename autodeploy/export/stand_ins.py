"""Replacing the functions that transformers has no interface for.

Each model's file holds its own copy of them under a fixed name, for kernel packages to replace.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from autodeploy.export import indexers, recurrent_sites

type Function = Callable[..., Any]

STAND_INS: dict[str, Any] = recurrent_sites.STAND_INS | indexers.STAND_INS

_REPLACING = threading.RLock()


@contextmanager
def _replaced(model: nn.Module, choose: Callable[[str, Function], Function]) -> Iterator[None]:
    """Other threads keep the usual functions. So does remote code, whose own may differ."""
    thread = threading.get_ident()

    def dispatch(usual: Function, chosen: Function, *args: Any, **kwargs: Any) -> Any:
        return (chosen if threading.get_ident() == thread else usual)(*args, **kwargs)

    classes = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    files = {c.__module__ for c in classes if c.__module__.startswith("transformers.models.")}
    with _REPLACING, ExitStack() as undo:
        for file in map(sys.modules.__getitem__, files):
            for name in STAND_INS.keys() & vars(file).keys():
                usual = getattr(file, name)
                undo.callback(setattr, file, name, usual)
                setattr(file, name, functools.partial(dispatch, usual, choose(name, usual)))
        yield


def stand_ins(model: nn.Module) -> AbstractContextManager[None]:
    return _replaced(model, lambda name, usual: STAND_INS[name])


def plain_torch_functions(model: nn.Module) -> AbstractContextManager[None]:
    """Meanwhile `model` ignores installed kernel packages, which may not run on its device."""
    return _replaced(model, lambda name, usual: inspect.unwrap(getattr(usual, "forward", usual)))
