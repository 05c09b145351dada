"""The launcher for everywhere that no kernel runs: whole leaves as tiles, fused by XLA."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.sweep import Controls, Leaf, Sweep, own_part


def launch(
    sweep: Sweep, leaves: Sequence[Leaf], controls: Controls, interpret: bool
) -> tuple[list[Leaf], jax.Array]:
    """Runs `sweep` over `leaves`, as `pallas_kernels.sweep` describes."""
    del interpret
    scalars, table, apply, part, _ = controls
    results, sums = [], []
    for i, leaf in enumerate(own_part(leaf, part) for leaf in leaves):
        new, summands = sweep(scalars, [column[i] for column in table], leaf)
        if apply is not None:
            new = [jnp.where(apply, x, leaf[at]) for at, x in zip(sweep.writes, new)]
        results.append(sweep.replace(leaf, new))
        sums.append([x.sum() for x in summands])
    return results, jnp.array(sums).T
