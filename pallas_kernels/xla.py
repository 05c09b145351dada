"""The launcher for everywhere that no kernel runs: whole leaves as tiles, fused by XLA."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.sweep import Leaf, Sweep


def launch(
    sweep: Sweep,
    leaves: Sequence[Leaf],
    scalars: Sequence[Any],
    table: Sequence[Sequence[Any]],
    apply: jax.Array | None,
    interpret: bool,
) -> tuple[list[Leaf], jax.Array]:
    """Runs `sweep` over `leaves`, as `pallas_kernels.sweep` describes."""
    del interpret
    results, sums = [], []
    for i, leaf in enumerate(leaves):
        new, summands = sweep(scalars, [column[i] for column in table], leaf)
        if apply is not None:
            new = [jnp.where(apply, x, leaf[at]) for at, x in zip(sweep.writes, new)]
        results.append(sweep.replace(leaf, new))
        sums.append([x.sum() for x in summands])
    return results, jnp.array(sums).T
