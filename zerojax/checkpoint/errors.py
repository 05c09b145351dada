"""The ways a checkpoint fails, and how a failure in one process reaches all of them."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from zerojax.distributed.service import Channel
from zerojax.errors import CheckpointError


class NoCheckpointError(CheckpointError):
    """There is no checkpoint, or none of that number. Starting afresh loses nothing."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint is there, but does not hold what was written."""


_KINDS = {kind.__name__: kind for kind in (NoCheckpointError, DamagedCheckpointError)}


def listing(items: Sequence[str], most: int = 8) -> str:
    more = f"; and {len(items) - most} more" if len(items) > most else ""
    return "; ".join(items[:most]) + more


def cause(error: BaseException) -> str:
    """An error's text, without the specs and source lines that TensorStore appends."""
    return re.split(r" \[[a-z_ \[\]\d]+='", str(error) or type(error).__name__)[0]


@contextlib.contextmanager
def on_all_processes(channel: Channel, doing: str) -> Iterator[None]:
    """Runs a block that may fail in some processes, and then raises in all of them or in none."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    if failure is None:
        report = None
    elif isinstance(failure, CheckpointError):
        report = type(failure).__name__, str(failure)
    else:
        report = CheckpointError.__name__, f"{doing} failed: {cause(failure)}"
    for process, found in enumerate(channel.exchange(report)):
        if found is not None:
            kind, text = found
            where = "" if report and text == report[1] else f" (in process {process})"
            raise _KINDS.get(kind, CheckpointError)(text + where) from failure
