import errno
import threading

import pytest

from zerojax.checkpoint import storage


@pytest.fixture
def held_writes(monkeypatch):
    """Background writes wait until this event is set."""
    release, write = threading.Event(), storage.write_arrays

    def held(*args):
        assert release.wait(60)
        return write(*args)

    monkeypatch.setattr(storage, "write_arrays", held)
    yield release
    release.set()


@pytest.fixture
def break_writes(monkeypatch):
    """After a call of this, background writes fail once their arrays are written."""
    write = storage.write_arrays

    def broken(*args):
        write(*args)
        raise OSError(errno.ENOSPC, "No space left on device")

    return lambda: monkeypatch.setattr(storage, "write_arrays", broken)
