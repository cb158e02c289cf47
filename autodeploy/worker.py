"""A rank that `auto_deploy` starts: `python -m autodeploy.worker FOLDER PARENT RANK`."""

import logging
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

WATCH_SECONDS = 0.2


def main(folder: Path, parent: int, rank: int) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 decides when requests have finished
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent, folder), daemon=True).start()
    logging.getLogger("autodeploy").setLevel(logging.ERROR)  # rank 0 gives the same warnings
    sys.stderr.isatty = lambda: False  # type: ignore[method-assign]  # and the progress bars
    # Nothing is forked. With another method, tqdm's lock would start a process to report its leak.
    multiprocessing.set_start_method("fork")

    def fail(error: BaseException) -> NoReturn:
        try:
            time.sleep(2 * WATCH_SECONDS)  # if the parent has died, leave it to `_end_with`
            (folder / f"error-{rank}").write_text(f"rank {rank} failed: {error!r}")
        finally:
            os._exit(1)

    try:
        from autodeploy.ranks import work  # it takes seconds, in which the parent may die

        work(folder, rank, fail)
    except Exception as error:
        fail(error)
    os._exit(0)


def _end_with(parent: int, folder: Path) -> NoReturn:
    while os.getppid() == parent:
        time.sleep(WATCH_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
