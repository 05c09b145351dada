"""Describe a state's leaves for a checkpoint, and match a checkpoint's entries to a state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from zerojax.checkpoint import values
from zerojax.checkpoint.errors import listing
from zerojax.checkpoint.fingerprint import fingerprint
from zerojax.checkpoint.manifest import Entry
from zerojax.checkpoint.shards import is_array
from zerojax.checkpoint.tree import Named, Path, Tree
from zerojax.distributed.guard import is_key
from zerojax.errors import CheckpointError, suggestion
from zerojax.padded import Padded

_HALF = ("bfloat16", "float16")
_SCALARS = {bool: jnp.bool_, int: jnp.integer, float: jnp.floating}


def data_leaves(tree: Tree) -> list[Named]:
    """Without code, such as the activation functions among an Equinox model's leaves."""
    return [leaf for leaf in tree.leaves if not callable(leaf.value)]


def describe(leaf: Named) -> Entry:
    value = leaf.value
    if not is_array(value):
        return Entry(leaf.path, value=values.encode(value, f"The leaf {leaf.name}"))
    if isinstance(value, jax.ShapeDtypeStruct | Tracer):
        raise CheckpointError(f"{leaf.name} has a shape but no values. Save a live state.")
    if isinstance(value, jax.Array | Padded) and value.is_deleted():
        raise CheckpointError(
            f"{leaf.name} was donated to a step. Save the state that the step returned."
        )
    entry = Entry(leaf.path, value.shape, value.dtype.name)
    if isinstance(value, jax.Array) and is_key(value):
        data_shape = jax.eval_shape(jax.random.key_data, value).shape
        entry.random = str(jax.random.key_impl(value)), list(data_shape[value.ndim :])
    elif not values.is_numeric(value.dtype):
        raise CheckpointError(f"{leaf.name} is an array of {value.dtype}. Use client_state for it.")
    entry.weak_type = isinstance(value, jax.Array) and not entry.random and value.weak_type
    return entry


def has_data(entry: Entry) -> bool:
    """Whether Orbax stores it. It takes neither an empty array nor an integer past 64 bits."""
    if entry.dtype is None:
        return type(entry.value) in _SCALARS and abs(entry.value) < 2**63
    return entry.base is None and 0 not in entry.shape


def is_counter(shape: Sequence[int], dtype: np.dtype) -> bool:
    return not shape and dtype.kind in "iu"


def mark_weights(tree: Tree, leaves: Sequence[Named], entries: Sequence[Entry]) -> None:
    """Tells the model's leaves from the optimizer's, by their types and by their roles.

    Types come first: to the step, running statistics are as much optimizer state as moments are.
    """
    parameters = {(e.path[-1:], e.shape) for e in entries if e.role == "parameter"}
    shapes = {shape for _, shape in parameters}
    for leaf, entry in zip(leaves, entries):
        counts = entry.random or is_counter(entry.shape, entry.data_dtype)
        if entry.role in ("parameter", "frozen") and not leaf.in_optimizer:
            entry.weight = not counts
        elif tree.has_optimizer:
            entry.weight = not (leaf.in_optimizer or counts)
        elif entry.role is not None:
            # A hand-written optimizer: its leaves are scalars, or mirror a parameter.
            mirrors = (entry.path[-1:], entry.shape) in parameters or (
                entry.shape in shapes and len(entry.shape) > 1
            )
            entry.weight = not (counts or mirrors or entry.shape == ())


def leave_out_frozen(
    leaves: Sequence[Named], entries: Sequence[Entry], trainable: Callable[[str], bool] | None
) -> None:
    """Replaces the weights that are not trained with their fingerprints."""
    if trainable is None and not any(entry.role for entry in entries):
        raise CheckpointError(
            "trainable_only=True needs a state that a wrapped step has returned. For another, "
            "pass a function that tells from a weight's name whether it is trained."
        )
    for leaf, entry in zip(leaves, entries):
        if trainable is None:
            frozen = entry.role == "frozen" and entry.weight
        else:
            frozen = entry.weight is not False and not trainable(entry.name)
        if frozen and entry.dtype is not None:
            entry.base = fingerprint(leaf.value)


def under(entries: Sequence[Entry], subtree: str | None, where: str) -> dict[Path, Entry]:
    """The entries below a dotted name, by the rest of their paths."""
    found = {}
    for entry in entries:
        for depth in range(len(entry.path) + 1):
            if ".".join(entry.path[:depth]) == (subtree or ""):
                found[entry.path[depth:]] = entry
                break
    if subtree and not found:
        known = {".".join(entry.path[:depth]) for entry in entries for depth in (1, 2)}
        raise CheckpointError(
            f"{where} has nothing under {subtree!r}. {suggestion(subtree, known)}"
        )
    return found


def _summary(shape: Sequence[int], dtype: str | None, value: Any) -> str:
    return f"a Python {type(value).__name__}" if dtype is None else f"{dtype}{list(shape)}"


def _fits(entry: Entry, like: Any, masters: bool) -> bool:
    saved = values.decode(entry.value)
    if entry.dtype is None and not is_array(like):
        return type(saved) is type(like)
    if entry.dtype is None or not is_array(like):
        # A counter that starts as a Python number is an array after one step.
        array, number = (like, saved) if entry.dtype is None else (entry, like)
        dtype = like.dtype if entry.dtype is None else entry.data_dtype
        kind = _SCALARS.get(type(number))
        return array.shape == () and kind is not None and jnp.issubdtype(dtype, kind)
    is_master = (entry.master or masters) and entry.dtype == "float32" and like.dtype.name in _HALF
    # A step turns a 64-bit NumPy leaf into a 32-bit array.
    narrowed = (
        isinstance(like, np.ndarray | np.generic) and jnp.result_type(like).name == entry.dtype
    )
    return entry.shape == like.shape and (entry.dtype == like.dtype.name or is_master or narrowed)


def match(
    tree: Tree, entries: Mapping[Path, Entry], weights_only: bool, masters: bool, where: str
) -> dict[Named, Entry]:
    """The entry of each leaf that is to be restored. Raises if anything is left over or differs.

    Args:
      masters: Whether the step that will get the state keeps half-precision weights in fp32.
    """
    leaves = data_leaves(tree)
    if weights_only:
        if any(entry.weight is None for entry in entries.values()) and not tree.has_optimizer:
            raise CheckpointError(
                f"{where} does not say which leaves are weights: it came from no wrapped step, and "
                "has no optax state. Restore just them, as in restore(params, subtree='params')."
            )
        leaves = [
            leaf
            for leaf in leaves
            if not leaf.in_optimizer
            and (leaf.path not in entries or entries[leaf.path].weight is not False)
        ]
        entries = {path: entry for path, entry in entries.items() if entry.weight is not False}
    paths = {leaf.path for leaf in leaves}
    pairs = {leaf: entries[leaf.path] for leaf in leaves if leaf.path in entries}
    problems = {
        "Not in the checkpoint": [leaf.name for leaf in leaves if leaf.path not in entries],
        "Not in the state": [".".join(path) for path in entries if path not in paths],
        "Different": [
            f"{leaf.name} was saved as {_summary(e.shape, e.dtype, values.decode(e.value))} but is "
            + _summary(np.shape(x), x.dtype.name if is_array(x) else None, x)
            for leaf, e in pairs.items()
            if not _fits(e, x := leaf.value, masters)
        ],
    }
    if text := " ".join(f"{kind}: {listing(names)}." for kind, names in problems.items() if names):
        raise CheckpointError(
            f"{where} does not fit this state. {text} Build the state as it was saved, or "
            "restore a part of it with weights_only=True or subtree=."
        )
    return pairs


def check_base(pairs: Mapping[Named, Entry], where: str) -> None:
    """Raises unless the state has the frozen weights that a trainable-only save left out."""
    wrong = [
        leaf.name
        for leaf, entry in pairs.items()
        if entry.base
        and (isinstance(leaf.value, jax.ShapeDtypeStruct) or fingerprint(leaf.value) != entry.base)
    ]
    if wrong:
        raise CheckpointError(
            f"{where} holds only the trainable leaves, and was trained on another base: "
            f"{listing(wrong)}. Load the weights that it was trained on, and then restore."
        )
