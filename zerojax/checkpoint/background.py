"""One save, from the copy that training waits for to the moment it is durable.

The thread needs no other Python thread, since none can start once the main one has ended. So a
program that never closes its checkpointer still gets its last checkpoint.
"""

import atexit
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from etils import epath

from zerojax.checkpoint import storage
from zerojax.checkpoint.errors import cause, on_all_processes
from zerojax.checkpoint.folder import UNFINISHED_MANIFEST, Folder, Saved
from zerojax.checkpoint.manifest import Entry, Manifest
from zerojax.checkpoint.shards import Snapshot, is_in_memory
from zerojax.distributed import failure
from zerojax.distributed.service import Channel
from zerojax.errors import CheckpointError

# For exchanges made by the thread that calls `save` or `restore`.
CALLERS = Channel("checkpoints")

_unreported: list["Save"] = []


class Save:
    """The writing of one checkpoint by all processes.

    Attributes:
      error: Set once the save has failed, until it has been raised.
    """

    def __init__(self, folder: Folder, number: int, keep: int | None, manifest: Manifest) -> None:
        self.error: CheckpointError | None = None
        self._folder, self._number, self._keep, self._manifest = folder, number, keep, manifest
        self._doing = f"Saving checkpoint {number} to {folder.path}"
        self._is_first = jax.process_index() == 0
        self._streamed = threading.Event()

    def start(
        self,
        arrays: Sequence[tuple[Entry, Any]],
        write_tree: Callable[[epath.Path], None],
        allow_older: bool,
    ) -> None:
        """Returns as soon as a step can no longer change what is saved."""
        self._on_demand = [(entry, x) for entry, x in arrays if not is_in_memory(x)]
        with contextlib.ExitStack() as lock:
            copy = None
            with on_all_processes(CALLERS, self._doing):
                if self._is_first:
                    lock.enter_context(self._folder.locked())
                    copy = self._folder.reserve(self._number, allow_older).copy
                self._snapshots = [
                    (entry, Snapshot.start(x, entry.data_shape, turn))
                    for turn, (entry, x) in enumerate(arrays)
                    if is_in_memory(x)
                ]
            saved = Saved(self._number, CALLERS.exchange(copy)[0])
            try:
                write_tree(self._folder.staging(saved))
            except (OSError, ValueError) as error:
                raise CheckpointError(f"{self._doing} failed: {cause(error)}") from error
            with on_all_processes(CALLERS, self._doing):
                for _, snapshot in self._snapshots:
                    snapshot.finish()
            arguments = saved, Channel(f"saves/{CALLERS.rounds}"), lock.pop_all()
        streams = bool(self._on_demand)
        self._thread = threading.Thread(
            target=self._run, args=arguments, name="zerojax-save", daemon=False
        )
        self._thread.start()
        _unreported.append(self)
        atexit.register(self._report_at_exit)
        if streams:
            self._streamed.wait()

    def _pending(self) -> Iterator[tuple[Entry, Snapshot]]:
        # These need not fit in memory together, so training waits while they are written.
        while self._on_demand:
            entry, leaf = self._on_demand.pop()
            yield entry, Snapshot.start(leaf, entry.data_shape, len(self._on_demand)).finish()
        self._streamed.set()
        yield from self._snapshots

    def _run(self, saved: Saved, channel: Channel, lock: contextlib.ExitStack) -> None:
        staging = self._folder.staging(saved)
        with lock:
            try:
                with on_all_processes(channel, self._doing):
                    if not staging.exists():
                        raise OSError("every host must see the same folder.")
                    if self._is_first:
                        (staging / UNFINISHED_MANIFEST).write_bytes(self._manifest.to_bytes())
                    storage.write_arrays(staging, self._pending())
                with on_all_processes(channel, self._doing):
                    if self._is_first:
                        storage.merge_arrays(staging)
                        self._folder.commit(saved, self._keep)
            except (CheckpointError, jax.errors.JaxRuntimeError) as error:
                if self._is_first:
                    with contextlib.suppress(OSError):
                        self._folder.clear_unfinished()  # On a full disk, this is the room.
                self.error = CheckpointError(str(error))
                self.error.__cause__ = error.__cause__
            finally:
                self._snapshots, self._on_demand = [], []
                self._streamed.set()

    def wait(self) -> None:
        """Returns once the checkpoint is durable. Raises a failure the first time only."""
        self._thread.join()
        if self in _unreported:
            _unreported.remove(self)
            atexit.unregister(self._report_at_exit)
        error, self.error = self.error, None
        if error is not None:
            raise error

    def _report_at_exit(self) -> None:
        if self.error is not None:
            failure.report_and_stop(f"CheckpointError: {self.error}")

    @staticmethod
    def join_all(folder: Folder) -> None:
        """Lets the saves to this folder end, also those of other checkpointers."""
        for save in _unreported:
            if save._folder.path == folder.path:
                save._thread.join()
