"""A checkpoint's tensors as one safetensors file, with neither the model's code nor its devices."""

import os

import jax
import numpy as np

from zerojax.checkpoint import contents, manifest, storage
from zerojax.checkpoint.errors import listing
from zerojax.checkpoint.folder import Folder, Saved
from zerojax.checkpoint.manifest import Entry
from zerojax.checkpoint.safetensors import write_safetensors
from zerojax.checkpoint.shards import Destination
from zerojax.errors import CheckpointError


def export(
    directory: os.PathLike[str] | str,
    output: os.PathLike[str] | str,
    *,
    number: int | None = None,
    dtype: str | None = None,
    subtree: str | None = None,
    everything: bool = False,
) -> tuple[int, list[str]]:
    """Exports one checkpoint, or the newest sound one of a folder. Returns its number and names."""
    folder = Folder(directory)

    def write(saved: Saved) -> tuple[int, list[str]]:
        reader = storage.Reader(folder.path / saved.name)
        entries = _chosen(reader, subtree, everything)

        def read(name: str) -> np.ndarray:
            entry = entries[name]
            whole = Destination(np.empty(0), entry.data_shape, entry.data_dtype, None)
            [_] = reader.fill([(entry, whole)])
            return whole.leaf()

        shapes = {
            name: jax.ShapeDtypeStruct(e.data_shape, e.data_dtype) for name, e in entries.items()
        }
        write_safetensors(output, shapes, read, dtype=dtype, metadata={"number": str(saved.number)})
        return saved.number, list(entries)

    if (folder.path / manifest.FILE).exists() and (one := Saved.parse(folder.path.name)):
        folder = Folder(folder.path.parent)
        return folder.first_sound([one], one.number if number is None else number, write)
    return folder.first_sound(folder.saved(), number, write)


def _chosen(reader: storage.Reader, subtree: str | None, everything: bool) -> dict[str, Entry]:
    found = contents.under(reader.manifest.entries, subtree, reader.where)
    arrays = {path: entry for path, entry in found.items() if entry.dtype and not entry.base}
    weights = {path: entry for path, entry in arrays.items() if entry.weight is not False}
    entries: dict[str, Entry] = {}
    # A subtree that has no weights was asked for by name.
    for path, entry in (arrays if everything or not weights else weights).items():
        name = ".".join(path) or entry.name or "value"
        if entries.setdefault(name, entry) is not entry:
            paths = listing([str(entries[name].path), str(entry.path)])
            raise CheckpointError(f"Two leaves would both be {name!r}: {paths}. Use --subtree.")
    if not entries:
        raise CheckpointError(f"{reader.where} has no arrays there to export.")
    return entries
