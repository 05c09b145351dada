"""The launcher for Hopper and newer GPUs: one kernel updates up to 16 leaves where they lie.

A leaf is seen flat and cut into three pieces: wide tiles, rows of 128 elements, and single
elements. Each tile, row or element is one thread block's work, so a ragged leaf needs neither
padding, which would copy it, nor masks, which Mosaic GPU lacks. Pieces of one width share launches.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.sweep import Leaf, Sweep, pack

_THREADS = 128
# Elements that a block loads, over all the arrays of a leaf. More costs registers and so
# resident blocks; fewer leaves too few bytes in flight.
_BLOCK_LOAD = 4096
# A launch takes time to compile for each of its leaves, but equal launches compile once. So
# a deep model is cheapest as many equal launches of moderate size.
_LEAVES_PER_LAUNCH = 16
# Blocks write their sums side by side, each leaf in whole rows of this length.
_SUMS_ROW = 256


class _Piece(NamedTuple):
    """`blocks` runs of `width` elements of a leaf, from run `start`, with sums from `slot` on."""

    leaf: int
    width: int
    start: int
    blocks: int
    slot: int


def _cut(sizes: Sequence[int], tile: int) -> tuple[list[_Piece], np.ndarray]:
    """The pieces of all leaves, and the leaf that owns each row of sums."""
    pieces, owners = [], []
    for leaf, size in enumerate(sizes):
        start = used = 0
        # A small leaf gains nothing from tiles that is worth a part in one more launch.
        tiled = size % tile == 0 or size > 16 * tile
        for width in (tile, _THREADS, 1) if tiled else (_THREADS, 1):
            if blocks := (size - start) // width:
                slot = len(owners) * _SUMS_ROW + used
                pieces.append(_Piece(leaf, width, start // width, blocks, slot))
                start, used = start + blocks * width, used + blocks
        owners += [leaf] * pl.cdiv(used, _SUMS_ROW)
    return pieces, np.array(owners, np.int32)


def _launches(pieces: Sequence[_Piece], leaves: Sequence[Leaf]) -> Iterator[list[_Piece]]:
    """Groups pieces of one width and dtypes: equal sizes as far as they go, then the others."""
    kinds = collections.defaultdict(lambda: collections.defaultdict(list))
    for piece in pieces:
        leaf = leaves[piece.leaf]
        kinds[piece.width, *(x.dtype for x in leaf)][leaf[0].size].append(piece)
    for by_size in kinds.values():
        equal, others = [], []
        for run in by_size.values():
            whole = len(run) - len(run) % _LEAVES_PER_LAUNCH
            equal += run[:whole]
            others += run[whole:]
        ordered = equal + others
        for at in range(0, len(ordered), _LEAVES_PER_LAUNCH):
            yield ordered[at : at + _LEAVES_PER_LAUNCH]


def _load(ref: Any, offset: jax.Array, width: int) -> jax.Array:
    if width == 1:
        return ref[offset]
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=min(4, width // _THREADS))
    return plgpu.load(ref.at[pl.ds(offset, width)], layout=layout, optimized=False)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run(
    sweep: Sweep,
    width: int,
    blocks: tuple[int, ...],
    interpret: bool,
    leaves: list[Leaf],
    places: jax.Array,
    scalars: jax.Array,
    table: list[jax.Array],
    sums: jax.Array | None,
) -> tuple[list[list[jax.Array]], jax.Array | None]:
    """One launch. `places[i]` holds piece i's leaf number, start, first block and slot."""
    state = [{at: jax.new_ref(leaf[at]) for at in sweep.writes} for leaf in leaves]
    sums_ref: Any = None if sums is None else jax.new_ref(sums)
    read_only = [{at: x for at, x in enumerate(leaf) if at not in sweep.writes} for leaf in leaves]

    def kernel(inputs: Any, places: Any, scalars: Any, table: Any) -> None:
        refs = [ins | outs for ins, outs in zip(inputs, state)]
        block = lax.axis_index("block")
        ends = itertools.accumulate(blocks[:-1])
        which = sum(((block >= end).astype(jnp.int32) for end in ends), jnp.int32(0))
        number, start, first, slot = (places[which, k] for k in range(4))
        # Multiplying last proves the alignment, without which loads are 4 bytes wide, not 16.
        offset = (start + block - first) * width

        def load(leaf: dict[int, Any]) -> list[jax.Array]:
            return [_load(leaf[at], offset, width) for at in range(len(leaf))]

        def store(leaf: dict[int, Any], new: list[jax.Array]) -> None:
            for at, x in zip(sweep.writes, new):
                leaf[at][offset if width == 1 else pl.ds(offset, width)] = x

        @pl.when(scalars[scalars.shape[0] - 1] != 0)
        def _() -> None:
            # Only loads and stores are repeated for each leaf; the arithmetic is compiled once.
            tiles = lax.switch(which, [functools.partial(load, leaf) for leaf in refs])
            shared = [scalars[k] for k in range(scalars.shape[0] - 1)]
            new, summands = sweep(shared, [column[number] for column in table], tiles)
            if new:
                lax.switch(which, [functools.partial(store, leaf) for leaf in refs], new)
            for k, x in enumerate(summands):
                sums_ref[k, slot + block - first] = x.sum() if width > 1 else x

    plgpu.kernel(
        kernel,
        grid=(sum(blocks),),
        grid_names=("block",),
        kernel_name=f"{sweep.name}_{width}",
        interpret=plgpu.InterpretGPUParams() if interpret else None,
        compiler_params=plgpu.CompilerParams(
            # Only these semantics put a barrier before a store. Single elements need it: all
            # 128 threads read the element, and none may see another's new value.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=width > 1,
        ),
    )(read_only, places, scalars, table)
    written = [[jax.freeze(leaf[at]) for at in sweep.writes] for leaf in state]
    return written, None if sums is None else jax.freeze(sums_ref)


def launch(
    sweep: Sweep,
    leaves: Sequence[Leaf],
    scalars: Sequence[Any],
    table: Sequence[Sequence[Any]],
    apply: jax.Array | None,
    interpret: bool,
) -> tuple[list[Leaf], jax.Array]:
    """Runs `sweep` over `leaves`, as `pallas_kernels.sweep` describes."""
    flat = [tuple(x.reshape(-1) for x in leaf) for leaf in leaves]
    tile = _BLOCK_LOAD // pl.next_power_of_2(len(flat[0]))
    pieces, owners = _cut([leaf[0].size for leaf in flat], tile)
    packed, columns = pack(scalars, apply), [jnp.asarray(x, jnp.float32) for x in table]
    sums = jnp.zeros((sweep.sums, owners.size * _SUMS_ROW), jnp.float32) if sweep.sums else None
    for group in _launches(pieces, flat):
        blocks = tuple(piece.blocks for piece in group)
        firsts = itertools.accumulate(blocks, initial=0)
        places = np.array([(p.leaf, p.start, at, p.slot) for p, at in zip(group, firsts)], np.int32)
        operands = [flat[piece.leaf] for piece in group]
        written, sums = _run(
            sweep, group[0].width, blocks, interpret, operands, places, packed, columns, sums
        )
        for piece, new in zip(group, written):
            flat[piece.leaf] = sweep.replace(flat[piece.leaf], new)
    results = [
        sweep.replace(leaf, [new[at] for at in sweep.writes]) for leaf, new in zip(leaves, flat)
    ]
    if sums is None:
        return results, jnp.zeros((0, len(leaves)))
    # A masked sum, because a scatter-add's atomics would round differently from run to run.
    owned = owners == jnp.arange(len(leaves))[:, None]
    rows = sums.reshape(sweep.sums, 1, owners.size, _SUMS_ROW).sum(-1)
    return results, jnp.where(owned, rows, 0).sum(-1)
