"""The folder that holds the checkpoints: which are there, and adding or removing one safely.

Checkpoint 100 is the folder `100`, written as `100.unfinished`. Saving it again commits `100.1`
and only then removes `100`, so a crash at any moment leaves one of them whole. A bucket cannot
rename folders: there the manifest alone is renamed, and the name `100.1` stays.
"""

import contextlib
import dataclasses
import fcntl
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from etils import epath

from zerojax.checkpoint import manifest
from zerojax.checkpoint.errors import DamagedCheckpointError, NoCheckpointError, listing
from zerojax.errors import CheckpointError, ZeroJaxWarning

T = TypeVar("T")
_NAME = re.compile(r"(0|[1-9][0-9]*)(?:\.([1-9][0-9]*))?")
_UNFINISHED = ".unfinished"
_LITTER = re.compile(_NAME.pattern + r"\.unfinished(\.orbax-checkpoint-tmp)?")
UNFINISHED_MANIFEST = manifest.FILE + _UNFINISHED
_LOCK_SECONDS = 1800


@dataclasses.dataclass(frozen=True, order=True)
class Saved:
    number: int
    copy: int = 0

    @classmethod
    def parse(cls, name: str) -> "Saved | None":
        match = _NAME.fullmatch(name)
        return cls(int(match[1]), int(match[2] or 0)) if match else None

    @property
    def name(self) -> str:
        return f"{self.number}.{self.copy}" if self.copy else str(self.number)


def sync(path: os.PathLike[str] | str) -> None:
    """Flushes a file, or the names in a folder, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Folder:
    """A local folder or a bucket's prefix.

    Attributes:
      damaged: The checkpoints that a restore has found damaged.
    """

    def __init__(self, directory: os.PathLike[str] | str) -> None:
        text = os.fspath(directory)
        self.is_local = "://" not in text
        if not text or not (self.is_local or text.startswith("gs://")):
            raise CheckpointError(f"Cannot keep checkpoints in {text!r}. Use a folder or gs://...")
        self.path = epath.Path(os.path.abspath(os.path.expanduser(text)) if self.is_local else text)
        self.damaged: set[Saved] = set()
        if self.is_local and self.path.exists() and not self.path.is_dir():
            raise CheckpointError(f"{self.path} is a file. Name a folder for the checkpoints.")

    def _children(self) -> list[epath.Path]:
        return list(self.path.iterdir()) if self.path.exists() else []

    def _is_committed(self, child: epath.Path) -> bool:
        return child.is_dir() if self.is_local else (child / manifest.FILE).exists()

    def _is_ours(self, saved: Saved) -> bool:
        """A folder with only a number to show may be someone else's, and is never removed."""
        return (self.path / saved.name / manifest.FILE).exists()

    def saved(self) -> list[Saved]:
        """The committed checkpoints, oldest first."""
        found = ((Saved.parse(child.name), child) for child in self._children())
        return sorted(saved for saved, child in found if saved and self._is_committed(child))

    def first_sound(self, found: list[Saved], number: int | None, read: Callable[[Saved], T]) -> T:
        """`read` of the given number, or else of the newest of `found` that is not damaged."""
        if number is not None:
            numbers = [str(saved.number) for saved in reversed(found)]
            found = [saved for saved in found if saved.number == number][-1:]
            if not found:
                has = f"It has: {listing(numbers)}." if numbers else "It has none."
                raise NoCheckpointError(f"{self.path} has no checkpoint {number}. {has}")
        if not found:
            one = (self.path / manifest.FILE).exists()
            hint = " It is one checkpoint itself: name the folder above it." if one else ""
            raise (CheckpointError if one else NoCheckpointError)(
                f"{self.path} has no checkpoints.{hint}"
            )
        faults: list[str] = []
        for saved in reversed(found):
            try:
                result = read(saved)
            except DamagedCheckpointError as error:
                self.damaged.add(saved)
                faults.append(str(error))
            else:
                if faults:
                    message = f"{' '.join(faults)} USING THE OLDER CHECKPOINT {saved.number}."
                    warnings.warn(message, ZeroJaxWarning, stacklevel=3)
                return result
        ending = " No sound checkpoint is left." if number is None else ""
        raise DamagedCheckpointError(" ".join(faults[:8]) + ending)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps out other writers, whose unfinished saves would look like litter."""
        if not self.is_local:
            yield
            return
        missing = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for path in missing:
            sync(path.parent)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            deadline = time.monotonic() + _LOCK_SECONDS
            while not _try_lock(descriptor, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise CheckpointError(f"Another job is saving to {self.path}. Use your own.")
                time.sleep(0.02)
            yield
        finally:
            _try_lock(descriptor, fcntl.LOCK_UN)  # A forked data loader may share the descriptor.
            os.close(descriptor)

    def reserve(self, number: int, allow_older: bool) -> Saved:
        """Chooses the name of a new checkpoint."""
        found = self.saved()
        newest = max((saved.number for saved in found if saved not in self.damaged), default=0)
        if number < newest and not allow_older:
            raise CheckpointError(
                f"Cannot save checkpoint {number}: {self.path} already has {newest}, which a "
                "restore would prefer. Use another folder, or pass allow_older=True."
            )
        self.clear_unfinished()
        if self.is_local:
            # If Orbax met a full disk on this process, the others would wait at its barrier.
            with tempfile.TemporaryFile(dir=self.path) as probe:
                probe.write(bytes(2**16))
        taken = [Saved.parse(child.name) for child in self._children()]
        copies = [saved.copy for saved in taken if saved and saved.number == number]
        return Saved(number, max(copies, default=-1) + 1)

    def clear_unfinished(self) -> None:
        """Removes what interrupted saves and removals left behind."""
        for child in self._children():
            if _LITTER.fullmatch(child.name) or (
                Saved.parse(child.name)
                and (child / UNFINISHED_MANIFEST).exists()
                and not self._is_committed(child)
            ):
                _delete(child)

    def staging(self, new: Saved) -> epath.Path:
        """Where to write a checkpoint, with its manifest under the unfinished name."""
        return self.path / (new.name + _UNFINISHED * self.is_local)

    def commit(self, new: Saved, keep: int | None) -> None:
        """Makes a checkpoint durable and visible, and only then removes those that it replaces."""
        staging = self.staging(new)
        (staging / UNFINISHED_MANIFEST).rename(staging / manifest.FILE)
        if self.is_local:
            for folder, _, files in os.walk(staging):
                for name in (*files, ""):
                    sync(os.path.join(folder, name))
            staging.rename(self.path / new.name)
            sync(self.path)
        self.damaged.discard(new)
        others = [saved for saved in self.saved() if saved != new and self._is_ours(saved)]
        sound = {saved.number for saved in others if saved not in self.damaged} | {new.number}
        # A damaged one takes no place among those kept, and stays until it is older than them.
        oldest = sorted(sound)[-keep:][0] if keep else 0
        self._remove([s for s in others if s.number == new.number or s.number < oldest])
        plain = self.path / str(new.number)
        if self.is_local and new.copy and not plain.exists():
            (self.path / new.name).rename(plain)
            sync(self.path)

    def _remove(self, unwanted: Collection[Saved]) -> None:
        for saved in unwanted:
            path = self.path / saved.name
            # It stops counting first, or a crash here would leave what looks like damage.
            if self.is_local:
                path = path.rename(self.staging(saved))
            else:
                (path / manifest.FILE).rename(path / UNFINISHED_MANIFEST)
            self.damaged.discard(saved)
            _delete(path)


def _delete(path: epath.Path) -> None:
    if os.path.islink(path):
        path.unlink()  # What it points to belongs to another run.
    else:
        path.rmtree()


def _try_lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some network file systems have no locks.
    return True
