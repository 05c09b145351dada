"""Turns SIGTERM and Ctrl-C into a request to save and stop that all processes see at one step.

Python runs a signal's handler only between the main thread's instructions, which may be minutes
away during a compilation. So a thread, woken by the signal itself, does what must happen at once.
"""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from typing import Any, Self

import jax
import tqdm

from zerojax.distributed import failure
from zerojax.distributed.service import Channel, rank

_NAMES = {signal.SIGTERM: "SIGTERM", signal.SIGINT: "Ctrl-C"}
# `timeout` and other wrappers signal both the process and its group, which is one request.
_ECHO_SECONDS = 0.02
_PROCESSES = Channel("stops")


class Stop:
    """Catches both signals for the length of a `with` block.

    Attributes:
      step: The newest step that was started. While it is None there is nothing to save, and a
        signal ends the process.
      received: The first signal that this process has had, or 0.
      signal: The signal that all processes have agreed to stop for, or 0.
    """

    def __init__(self) -> None:
        self.step: int | None = None
        self.signal = self.received = 0

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            read, write = os.pipe()
            os.set_blocking(write, False)
            thread = threading.Thread(target=self._listen, args=(read,), name="zerojax-stop")
            thread.start()
            undo.callback(os.close, read)
            undo.callback(thread.join)
            undo.callback(os.close, write)
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(write))
            for number in _NAMES:
                # A shell has its background jobs ignore Ctrl-C.
                if (previous := signal.getsignal(number)) != signal.SIG_IGN:
                    signal.signal(number, self._receive)
                    undo.callback(signal.signal, number, previous or signal.SIG_DFL)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def requested(self) -> bool:
        """Whether any process has had a signal. It waits for their hosts, and for no device."""
        self.signal = max(_PROCESSES.exchange(self.received))
        return bool(self.signal)

    def _receive(self, number: int, _: Any = None) -> None:
        self.received = self.received or number

    def _listen(self, pipe: int) -> None:
        interrupted = False
        while found := os.read(pipe, 1):
            if (number := found[0]) not in _NAMES:
                continue
            name, step = _NAMES[signal.Signals(number)], self.step
            if step is None or (interrupted and number == signal.SIGINT):
                _tell(f"{name}: ending now. The checkpoints are as they were.")
                failure.stop(name, 128 + number)
            self._receive(number)
            interrupted |= number == signal.SIGINT
            time.sleep(_ECHO_SECONDS)
            if select.select([pipe], [], [], 0)[0]:
                os.read(pipe, 64)
            again = " Press Ctrl-C again to end at once, without saving." * interrupted
            _tell(f"{name} at step {step}: saving and stopping.{again}")


def _tell(text: str) -> None:
    several = jax.distributed.is_initialized()
    # Ctrl-C also ends the `tee` that the output goes through.
    with contextlib.suppress(OSError):
        tqdm.tqdm.write(f"Process {rank()}: " * several + f"{text}\n", sys.stderr, end="")
