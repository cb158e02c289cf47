"""Kernels that the host launches. A rehearsal of their launches compiles them side by side."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any

import torch
import triton

from autodeploy.progress import progress

OPTIONS = {"enable_fp_fusion": True}  # Triton warns unless told, since its default will change

_REHEARSED: ContextVar[set[Any]] = ContextVar("rehearsed")


class Kernel:
    """As `triton.jit`'s result, except that a launch in a rehearsal only compiles."""

    def __init__(self, function: Callable[..., None], varying: tuple[str, ...]) -> None:
        self._jitted = triton.jit(function, do_not_specialize=varying)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        if (rehearsed := _REHEARSED.get(None)) is None:
            return functools.partial(self._jitted.run, grid=grid, warmup=False, **OPTIONS)
        compile_only = functools.partial(self._jitted.warmup, grid=grid, **OPTIONS)
        return lambda *args, **kwargs: rehearsed.add(compile_only(*args, **kwargs))


def kernel(*varying: str) -> Callable[[Callable[..., None]], Kernel]:
    """`varying` names the integers whose values must not each get a variant of the kernel."""
    return lambda function: Kernel(function, varying)


@contextmanager
def compiling_ahead(rehearse: Callable[[], None]) -> Iterator[None]:
    """While the block runs, other threads compile and load what `rehearse` would launch.

    Since it launches nothing, its tensors may be on the meta device.
    """
    rehearsed: set[Any] = set()

    def load(one: Any) -> object:
        """Asked for `run`, Triton 3.6 waits for a C compiler too."""
        return (one.result() if isinstance(one, triton.FutureKernel) else one).run

    count = max(2, torch.get_num_threads())  # which ranks have shared out
    device = torch.cuda.current_device()
    threads = ThreadPoolExecutor(count, "autodeploy-compile", torch.cuda.set_device, (device,))
    try:
        context = Context()  # both modes end with it, whereas leaving Triton's would wait
        context.run(triton.AsyncCompileMode(threads).__enter__)
        context.run(_REHEARSED.set, rehearsed)
        context.run(rehearse)
        loading = threads.map(load, rehearsed)
        yield
        with progress("Compiling kernels", len(rehearsed)) as advance:
            for _ in loading:
                advance(1)
    finally:
        threads.shutdown(cancel_futures=True)
        for one in rehearsed:
            if isinstance(one, triton.FutureKernel):
                one.result(ignore_errors=True)  # or Triton would cache one that was cancelled
