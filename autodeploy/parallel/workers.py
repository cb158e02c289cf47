"""The other ranks on this host: fresh interpreters, which never import the user's script."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from autodeploy.errors import AutoDeployError, ConfigError
from autodeploy.parallel.group import Group

LEAVING_SECONDS = 5  # then a worker is killed
DYING_SECONDS = 1  # a worker's connections close a little before it has an exit code


class Workers:
    """They share a private folder with rank 0: their task, the store, and any last words."""

    def __init__(self, task: object, size: int, device: torch.device) -> None:
        self._size, self._device, self._threads = size, device, torch.get_num_threads()
        self._directory = tempfile.TemporaryDirectory(prefix="autodeploy-")
        self._folder = Path(self._directory.name)
        try:
            torch.save(task, self._folder / "task")
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError, OSError) as error:
            self._directory.cleanup()
            raise ConfigError(
                f"the model or a setting cannot be sent to the other ranks: {error}. "
                "Save a model object, and pass its folder"
            ) from error
        threads = max(1, self._threads // size)
        if device.type == "cpu":
            torch.set_num_threads(threads)
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": str(threads)}
        command = [sys.executable, "-P", "-m", "autodeploy.worker"]
        command += [self._directory.name, str(os.getpid())]
        self.processes = {
            rank: subprocess.Popen([*command, str(rank)], stdin=subprocess.DEVNULL, env=environment)
            for rank in range(1, size)
        }

    def connect(self) -> Group:
        """Wait until all have exported the model. gloo would wait for a dead one for ever."""
        ready = [self._folder / f"ready-{rank}" for rank in self.processes]
        while not (cause := self._death()) and not all(map(Path.exists, ready)):
            time.sleep(0.05)
        if cause:
            raise AutoDeployError(cause)
        (self._folder / "task").unlink()
        group = Group(store_in(self._folder), 0, self._size, self._device, loopback=True)
        group.cause = lambda: self._death(DYING_SECONDS)
        group.on_failure.append(lambda failure: self.kill())
        return group

    def kill(self) -> None:
        for process in self.processes.values():
            process.kill()
            process.wait()

    def close(self) -> None:
        deadline = time.monotonic() + LEAVING_SECONDS
        for process in self.processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
        self.kill()
        self._directory.cleanup()
        self.restore_threads()

    def restore_threads(self) -> None:
        """torch keeps a count for each thread, so this mends only the caller's and later ones'."""
        if self._device.type == "cpu":
            torch.set_num_threads(self._threads)

    def _death(self, seconds: float = 0) -> str | None:
        """What ended the first worker to go. One that was killed comes before those it upset."""
        deadline = time.monotonic() + seconds
        while not (codes := {r: p.returncode for r, p in self.processes.items() if p.poll()}):
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.02)
        rank = min(codes, key=codes.__getitem__)
        if codes[rank] < 0:
            return f"rank {rank} was killed by signal {-codes[rank]}"
        errors = sorted(self._folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
        return errors[0].read_text() if errors else f"rank {rank} exited with code {codes[rank]}"


def store_in(folder: Path) -> dist.Store:
    return dist.FileStore(str(folder / "store"), -1)
