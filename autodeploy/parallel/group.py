"""The ranks that serve one model. Its backends are its own, never torch's default group."""

import ctypes
import os
import pickle
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autodeploy.errors import AutoDeployError
from autodeploy.runtime.transfer import on_device

FOREVER = timedelta(days=3650)  # a rank may wait any time for a request, or for a slower rank
SILENCE = timedelta(seconds=25)  # after this long, another host counts as lost
BEAT = timedelta(seconds=1)
ABORT_SECONDS = 3
FRAME = 4096  # bytes: a message that fits takes one exchange, and any other two

# torch enters a backend in a global table on its first collective, and takes no lock for that.
_FIRST_USE = threading.Lock()


class Group:
    """One rank's connections: for the graph's tensors, for messages, and for a heartbeat."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, loopback: bool
    ) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.failure: AutoDeployError | None = None
        self.on_failure: list[Callable[[AutoDeployError], object]] = []
        self.cause: Callable[[], str | None] = lambda: None  # what a launcher knows of a death
        self._failing, self._leaving = threading.Lock(), threading.Event()
        self._nccl: Any = None
        store.set_timeout(FOREVER)
        self._gloo: Any = self._connect(store, "messages", FOREVER, loopback)
        heart = self._connect(store, "heart", FOREVER if loopback else SILENCE, loopback)
        self._heart = threading.Thread(target=self._beat, args=[heart], daemon=True)
        self._heart.start()

        on_gpu = device.type == "cuda"
        place = socket.gethostname(), on_gpu and str(torch.cuda.get_device_properties(device).uuid)
        places = self.collect(place)
        self.sharing = places.count(place)  # the ranks that use this device's memory
        if on_gpu and len(set(places)) == size:  # NCCL refuses two ranks on one GPU
            self._start_nccl(store, loopback)

    @property
    def capturable(self) -> bool:
        """Whether CUDA graphs can hold its collectives."""
        return self._nccl is not None

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._exchange("allreduce", dist.AllreduceOptions(), x.contiguous())

    def all_gather(self, x: Tensor, ranks: int) -> Tensor:
        x = x.contiguous() if self._nccl else x.cpu().contiguous()
        parts = x.new_empty((ranks, *x.shape))
        options = dist.distributed_c10d.AllgatherOptions()
        self._run("_allgather_base", options, parts.view(-1), x.view(-1))
        return parts.to(self.device).movedim(0, -2).flatten(-2)

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x`, on the device, with rank 0's."""
        self._exchange("broadcast", dist.BroadcastOptions(), x)

    def tell(self, message: Any = None, source: int = 0) -> Any:
        """Every rank calls it, and gets the message of `source`."""
        data = pickle.dumps(message) if self.rank == source else b""
        frames = bytearray((len(data).to_bytes(8) + data).ljust(FRAME))
        self._share(memoryview(frames)[:FRAME], source)
        if (size := 8 + int.from_bytes(frames[:8])) > FRAME:
            frames = frames.ljust(size)
            self._share(memoryview(frames)[FRAME:], source)
        return message if self.rank == source else pickle.loads(frames[8:size])

    def collect(self, message: Any) -> list[Any]:
        return [self.tell(message, source) for source in range(self.size)]

    def fail(self, error: BaseException) -> AutoDeployError:
        """Give up for good: after an error, the ranks no longer agree on what comes next."""
        with self._failing:
            if self.failure is None:
                cause = self.cause() or f"rank {self.rank} failed, or lost another: {error!r}"
                self.failure = AutoDeployError(f"the model's ranks have stopped: {cause}")
                for react in self.on_failure:
                    react(self.failure)
                self._end_nccl(0)  # or its kernels would wait for the lost rank
        return self.failure

    def close(self) -> None:
        """Every rank calls it, once no CUDA graph holds a collective."""
        self._leaving.set()
        self._heart.join()
        if self._nccl is not None and self.failure is None:
            torch.cuda.current_stream(self.device).synchronize()
            self._end_nccl(ABORT_SECONDS)
        self._gloo = self._nccl = None
        self.on_failure.clear()

    def _exchange(self, name: str, options: Any, x: Tensor) -> Tensor:
        buffer = x if self._nccl else x.cpu()
        self._run(name, options, [buffer])
        return x if buffer is x else x.copy_(buffer)

    def _run(self, name: str, options: Any, *tensors: Any) -> None:
        options.asyncOp = False  # NCCL then launches on the current stream
        if self._nccl is None:
            self._wait(getattr(self._gloo, name)(*tensors, options))
        elif (work := getattr(self._nccl, name)(*tensors, options)) is not None:
            work.wait()

    def _share(self, data: memoryview, source: int) -> None:
        self._wait(self._gloo.broadcast(torch.frombuffer(data, dtype=torch.uint8), source))

    def _wait(self, work: Any) -> None:
        """In short waits, which notice Ctrl-C, and a host that has fallen silent."""
        while not work.is_completed():
            if self.failure is not None:  # gloo cannot cancel, and freeing it would wait for `work`
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gloo))
                raise self.failure
            with suppress(RuntimeError):
                work.wait(BEAT)
        work.wait()

    def _connect(self, store: dist.Store, name: str, timeout: timedelta, loopback: bool) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        place = dist.PrefixStore(name, store), self.rank, self.size
        if loopback:
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
        backend = gloo(*place, options if loopback else timeout)
        with _FIRST_USE:
            first = backend.allreduce([torch.zeros(1)])
        first.wait()
        return backend

    def _start_nccl(self, store: dist.Store, loopback: bool) -> None:
        if loopback:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # it has no other way to be told
        with on_device(self.device):
            nccl: Any = dist.ProcessGroupNCCL
            self._nccl = nccl(dist.PrefixStore("nccl", store), self.rank, self.size, nccl.Options())
            self.all_reduce(torch.zeros(1, device=self.device))  # it connects on first use
            torch.cuda.current_stream().synchronize()

    def _end_nccl(self, seconds: float) -> None:
        """Aborting stops its kernels at once, but returns only when no CUDA graph holds them."""
        if self._nccl is not None:
            aborting = threading.Thread(target=self._nccl.abort, daemon=True)
            aborting.start()
            aborting.join(seconds)

    def _beat(self, heart: Any) -> None:
        """Notice a lost rank even while idle. The beats end once all ranks are leaving."""
        try:
            while self.failure is None:
                leaving = torch.tensor([int(self._leaving.wait(BEAT.total_seconds()))])
                heart.allreduce([leaving]).wait()
                if leaving == self.size:
                    return
        except RuntimeError as error:
            self.fail(error)
