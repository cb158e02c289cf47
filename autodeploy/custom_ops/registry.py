"""What makes a function an op: a fake for shapes, and implementations that declare their needs."""

import importlib
import importlib.util
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch

from autodeploy.formats.codes import E4M3

# A tensor inside a tuple of settings. While passes run, it is that tensor's node in the graph.
type Operand = Any

# An op's arguments by name. While compiling, the tensors among them are fake.
Arguments = Mapping[str, Any]
Check = Callable[[Arguments], str | None]  # gives an objection, or None
Capabilities = Collection[tuple[int, int]]


@dataclass(frozen=True)
class Target:
    """The device that a graph is compiled for. It need not be present."""

    device: torch.device
    capability: tuple[int, int] | None = None

    @staticmethod
    def of(device: torch.device) -> "Target":
        on_gpu = device.type == "cuda"
        return Target(device, torch.cuda.get_device_capability(device) if on_gpu else None)


@dataclass(frozen=True)
class Support:
    """Exactly what an implementation can run. A field left at None restricts nothing."""

    device: str | None = None
    capabilities: Capabilities | None = None
    dtypes: Collection[torch.dtype] | None = None  # of the op's first argument
    packages: Collection[str] = ()
    check: Check | None = None  # head sizes and features
    fp8_capabilities: Capabilities | None = None  # if fewer, when an argument is in FP8

    def objection(self, target: Target, arguments: Arguments) -> str | None:
        """Why this call cannot run on `target`, or None if it can."""
        dtype = next(iter(arguments.values())).dtype
        if self.device not in (None, target.device.type):
            return f"it runs on {self.device}, not {target.device.type}"
        has_fp8 = any(getattr(x, "dtype", None) == E4M3 for x in arguments.values())
        capabilities = (has_fp8 and self.fp8_capabilities) or self.capabilities
        if capabilities is not None and target.capability not in capabilities:
            built = ", ".join(map(_dotted, sorted(capabilities)))
            return f"it needs compute capability {built}, not {_dotted(target.capability or ())}"
        if self.dtypes is not None and dtype not in self.dtypes:
            return f"it has no {dtype} kernel"
        if self.check is not None and (reason := self.check(arguments)):
            return reason
        for package in self.packages:
            if importlib.util.find_spec(package) is None:
                return f"the {package} package is not installed"
        return None


def _dotted(capability: tuple[int, ...]) -> str:
    return ".".join(map(str, capability))


@dataclass(frozen=True)
class Implementation:
    """A faster way to run an op: the function of the op's name in `module`."""

    name: str
    module: str  # imported only once chosen, so that a CPU never imports Triton
    support: Support = Support()
    automatic: bool = True  # whether it may be chosen without being asked for
    chains: bool = False  # whether it takes `pdl=True`; see kernels/chain.py
    rehearses: bool = False  # whether it takes meta tensors in a rehearsal; see kernels/launch.py
    packs_weight: bool = False  # whether it prefers `weight` in oneDNN's blocked layout

    def load(self) -> ModuleType:
        return importlib.import_module(self.module)


class Scratch(NamedTuple):
    """Bytes that an op holds while it runs, if they are far more than its result takes."""

    per_token: int = 0
    fixed: int = 0


@dataclass(frozen=True)
class Op:
    fake: Callable[[Arguments], Any]
    implementations: tuple[Implementation, ...]  # fastest first; the reference comes after them
    syncs: bool  # whether the reference reads tensors on the host, which CUDA graphs forbid
    scratch: Callable[[Arguments], Scratch]


OPS: dict[Callable[..., Any], Op] = {}


def custom_op[Function: Callable[..., Any]](
    *implementations: Implementation,
    fake: Callable[[Arguments], Any],
    syncs: bool = False,
    scratch: Callable[[Arguments], Scratch] = lambda arguments: Scratch(),
) -> Callable[[Function], Function]:
    """Register a reference as an op. Its signature is the schema; `fake` returns empty outputs."""

    def register(reference: Function) -> Function:
        OPS[reference] = Op(fake, implementations, syncs, scratch)
        return reference

    return register


def fastest[Function: Callable[..., Any]](
    reference: Function, target: Target, arguments: Arguments
) -> Function:
    """The best implementation of an op that runs outside the graph."""
    for candidate in OPS[reference].implementations:
        if candidate.support.objection(target, arguments) is None:
            return getattr(candidate.load(), reference.__name__)
    return reference


HALF_DTYPES = (torch.bfloat16, torch.float16)
TRITON_CAPABILITIES = ((8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1))


def triton_implementation(
    module: str,
    check: Check | None = None,
    capabilities: Capabilities = TRITON_CAPABILITIES,
) -> Implementation:
    """Declare one of our own Triton implementations; `module` is relative to `custom_ops`."""
    dtypes = (*HALF_DTYPES, torch.float32)
    support = Support("cuda", capabilities, dtypes, ("triton",), check)
    return Implementation("triton", f"{__package__}.{module}", support, chains=True, rehearses=True)
