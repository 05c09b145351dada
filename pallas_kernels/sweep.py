"""The contract between the optimizers and the launchers: one in-place pass over many leaves.

A launcher is `launch(sweep, leaves, scalars, table, apply, interpret) -> (leaves, sums)`:

- `leaves[i]` is a tuple of non-empty arrays of one shape, such as a weight and its moments.
- `scalars` are shared by all leaves, and `table[k][i]` is leaf i's own k-th scalar.
- `apply` is None, or a boolean scalar. When it is false, every bit stays and `sums` is undefined.
- `sums[k, i]` is the total over leaf i of the sweep's k-th summand.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.arithmetic import Rule

Leaf = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What a pass computes. It is hashable, so that equal launches are compiled once.

    Attributes:
      body: `(rule, scalars, row, tiles) -> (new tiles, summands)`, all of them elementwise.
        `row` is the leaf's entries of the table, and `tiles` are in their stored dtypes.
      rule: Passed on to `body`.
      writes: The positions in a leaf that the new tiles replace.
      sums: How many summands `body` returns.
    """

    body: Callable[..., tuple[Sequence[jax.Array], Sequence[jax.Array]]]
    rule: Rule = dataclasses.field(default_factory=Rule)
    writes: tuple[int, ...] = ()
    sums: int = 0

    def __call__(
        self, scalars: Sequence[Any], row: Sequence[Any], tiles: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], Sequence[jax.Array]]:
        new, summands = self.body(self.rule, scalars, row, tiles)
        return [x.astype(tiles[i].dtype) for i, x in zip(self.writes, new)], summands

    @property
    def name(self) -> str:
        """The kernel's name in profiles."""
        return self.body.__name__.strip("_")

    def replace(self, leaf: Leaf, new: Sequence[jax.Array]) -> Leaf:
        """`leaf` with `new`, in the leaf's own shape, at the written positions."""
        written = dict(zip(self.writes, new))
        return tuple(written[i].reshape(x.shape) if i in written else x for i, x in enumerate(leaf))


def pack(scalars: Sequence[Any], apply: jax.Array | None) -> jax.Array:
    """One float32 vector for a kernel to read: the scalars, and last the flag."""
    return jnp.array([*scalars, True if apply is None else apply], jnp.float32)
