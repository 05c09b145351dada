"""Finds the donated leaves whose memory a call also holds in another place.

Two arrays can share a buffer, on all devices or on one, as after a `device_put`. XLA then refuses
the launch on those devices, and the others wait for ever. Asking for addresses is too slow for each
call, so it is done only for leaves that are new: neither a step's results nor passed before.
"""

import collections
import operator
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import jax

from zerojax.disk.leaf import OnDisk
from zerojax.state import stored

# The ids of the state that the latest calls of any step returned, and one of its leaves. Once
# that has gone, the ids may be those of other arrays.
_RETURNED: collections.deque[tuple[Any, list[int]]] = collections.deque(maxlen=4)


def note_returned(state: Sequence[Any]) -> None:
    """`state` is what an executable has just made, so each leaf has memory of its own."""
    if state:
        _RETURNED.appendleft((weakref.ref(state[0]), list(map(id, state))))


def buffers(leaf: Any) -> set[Any]:
    """The addresses of a leaf's shards. A leaf that has none stands for itself."""
    data = leaf if isinstance(leaf, OnDisk) else stored(leaf)
    if not isinstance(data, jax.Array) or not data.size or data.is_deleted():
        return {id(data)}
    return {(x.device, x.data.unsafe_buffer_pointer()) for x in data.addressable_shards}


class Aliases:
    """For calls whose leaves have the shapes of `leaves`, of which those at `donated` are."""

    def __init__(self, leaves: Sequence[Any], donated: Collection[int]) -> None:
        self._donated = set(donated)
        alike = collections.defaultdict(list)
        for i, leaf in enumerate(leaves):
            alike[getattr(leaf, "size", None), getattr(leaf, "dtype", None)].append(i)
        # Those that are kept come first, since it is a donated one that has to be copied.
        self._groups = [
            sorted(group, key=self._donated.__contains__)
            for (size, _), group in alike.items()
            if size is not None and len(group) > 1 and not self._donated.isdisjoint(group)
        ]
        members = [i for group in self._groups for i in group]
        self._given_up = [i for i in members if i in self._donated]
        self._kept = [i for i in members if i not in self._donated]
        self._checked: list[Any] = [lambda: None] * len(self._kept)

    def among(self, leaves: Sequence[Any]) -> list[int]:
        """The indices of the leaves to copy."""
        new = set(map(id, map(leaves.__getitem__, self._given_up)))
        is_repeated = len(new) < len(self._given_up)
        for witness, ids in _RETURNED:
            if new and (leaf := witness()) is not None and not leaf.is_deleted():
                new.difference_update(ids)
        kept = list(map(leaves.__getitem__, self._kept))
        if not all(map(operator.is_, kept, map(operator.call, self._checked))):
            new.update(id(x) for x, old in zip(kept, self._checked) if x is not old())
            self._checked = [
                weakref.ref(x) if type(x).__weakrefoffset__ else lambda: None for x in kept
            ]
        shared = []
        for group in self._groups if new or is_repeated else ():
            if is_repeated or any(id(leaves[i]) in new for i in group):
                seen: set[Any] = set()
                for i in group:
                    own = buffers(leaves[i])
                    if i in self._donated and not seen.isdisjoint(own):
                        shared.append(i)
                    seen |= own
        return shared
