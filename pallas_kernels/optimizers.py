"""Adam and LAMB as passes over many leaves, and as the update of one leaf in plain JAX."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.arithmetic import Hyper, Rule, direction, moments, square, trust_ratio
from pallas_kernels.backends import Backend
from pallas_kernels.sweep import Controls, Sweep

Tiles = Sequence[jax.Array]


def _widen(tiles: Tiles, scalars: Sequence[Any] = ()) -> tuple[list[jax.Array], list[jax.Array]]:
    """Tiles and scalars in float32, or in the tiles' dtype if that is wider."""
    dtype = jnp.result_type(jnp.float32, *tiles)
    return [x.astype(dtype) for x in tiles], [
        jnp.asarray(x, jnp.finfo(dtype).dtype) for x in scalars
    ]


def _unpack(
    scalars: Sequence[Any], row: Sequence[Any], tiles: Tiles
) -> tuple[Hyper, jax.Array, list[jax.Array]]:
    """A leaf's own hyperparameters, the gradients' multiplier, and the widened tiles."""
    wide, (*shared, scale, decayed) = _widen(tiles, [*scalars, row[0]])
    hyper = Hyper(*shared)
    return hyper._replace(weight_decay=hyper.weight_decay * decayed), scale, wide


def _as_stored(new: Tiles, old: Tiles) -> list[jax.Array]:
    """New moments as LAMB's second pass will read them, so that its norm is of that direction."""
    return [x.astype(stored.dtype).astype(x.dtype) for x, stored in zip(new, old)]


def _adam(rule: Rule, scalars: Any, row: Any, tiles: Tiles) -> tuple[Tiles, Tiles]:
    h, scale, (param, mu, nu, grad) = _unpack(scalars, row, tiles)
    grad, mu, nu = moments(rule, h, param, scale * grad, mu, nu)
    return (param + h.step * direction(rule, h, param, grad, mu, nu), mu, nu), ()


def _lamb_moments(rule: Rule, scalars: Any, row: Any, tiles: Tiles) -> tuple[Tiles, Tiles]:
    h, scale, (param, mu, nu, grad) = _unpack(scalars, row, tiles)
    new = _as_stored(moments(rule, h, param, scale * grad, mu, nu)[1:], tiles[1:])
    return new, (square(param), square(direction(rule, h, param, None, *new)))


def _lamb_weights(rule: Rule, scalars: Any, row: Any, tiles: Tiles) -> tuple[Tiles, Tiles]:
    # Computing the direction again reads fewer bytes than storing it would write and read.
    h, _, (param, mu, nu) = _unpack(scalars, row, tiles)
    return (param + h.step * row[1] * direction(rule, h, param, None, mu, nu),), ()


def _squares(rule: Rule, scalars: Any, row: Any, tiles: Tiles) -> tuple[Tiles, Tiles]:
    (tile,), _ = _widen(tiles)
    return (), (square(tile),)


def sums_of_squares(arrays: Tiles, *, backend: Backend) -> jax.Array:
    """Each array's sum of squares, in float32 at least, from one read-only pass."""
    return backend.run(Sweep(_squares, sums=1), [(x,) for x in arrays], Controls())[1][0]


def update_in_place(
    rule: Rule,
    hyper: Hyper,
    params: Tiles,
    grads: Tiles,
    mu: Tiles,
    nu: Tiles,
    *,
    backend: Backend,
    decayed: Sequence[bool] | None = None,
    grad_scale: Any = 1.0,
    apply: jax.Array | None = None,
    axis_name: Hashable | None = None,
    copies: Sequence[int] | None = None,
    part: Any = 0,
) -> tuple[list[jax.Array], list[jax.Array], list[jax.Array]]:
    """The new weights and moments, written over the old ones when the caller donates those.

    Adam takes one pass and LAMB two. On several devices, call this inside
    `jax.shard_map(..., check_vma=False)`; any padding of the shards must be zeros.

    Args:
      rule: The kind of optimizer.
      hyper: This update's scalars.
      params: The weights, or this device's shards of them. Any shapes.
      grads: Their gradients.
      mu: Their first moments.
      nu: Their second moments.
      backend: The launcher, usually from `backend_for`.
      decayed: Whether each leaf has weight decay. By default all do.
      grad_scale: Multiplies every gradient: the inverse loss scale times the clipping factor.
      apply: A boolean scalar. When it is false, weights and moments keep every bit.
      axis_name: The mesh axis, or tuple of axes, over which LAMB sums all its norms at once.
      copies: For each leaf, how many devices along `axis_name` hold the same shard. By default 1.
      part: This device's position among the shards. A weight may be given whole beside sharded
        moments; that part of it is then read where it lies, and its gradient's memory is reused.
    """
    if not params:
        return [], [], []
    leaves = list(zip(params, mu, nu, grads, strict=True))
    decays = np.array([True] * len(leaves) if decayed is None else decayed, np.float32)
    controls = Controls([*hyper, grad_scale], [decays], apply, part, spare=grads)
    if rule.trust_ratio:
        first = Sweep(_lamb_moments, rule, writes=(1, 2), sums=2)
        leaves, sums = backend.run(first, leaves, controls)
        if axis_name is not None:
            sums = lax.psum(sums / np.array(copies or 1, np.float32), axis_name)
        second = Sweep(_lamb_weights, rule, writes=(0,))
        controls = controls._replace(table=[decays, trust_ratio(hyper, *sums)])
        leaves, _ = backend.run(second, [leaf[:3] for leaf in leaves], controls)
    else:
        leaves, _ = backend.run(Sweep(_adam, rule, writes=(0, 1, 2)), leaves, controls)
    return [x[0] for x in leaves], [x[1] for x in leaves], [x[2] for x in leaves]


def leaf_update(
    rule: Rule,
    hyper: Hyper,
    grad: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    param: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """What to add to one whole weight, and its new moments, as optax would return them."""
    given = [grad, mu, nu] if param is None else [grad, mu, nu, param]
    (g, m, v, *weight), scalars = _widen(given, hyper)
    h, p = Hyper(*scalars), weight[0] if weight else None
    g, m, v = moments(rule, h, p, g, m, v)
    if rule.trust_ratio:
        m, v = _as_stored((m, v), (mu, nu))
    result, step = direction(rule, h, p, g, m, v), h.step
    if rule.trust_ratio:
        step = step * trust_ratio(h, square(weight[0]).sum(), square(result).sum())
    return (step * result).astype(jnp.result_type(*given)), m.astype(mu.dtype), v.astype(nu.dtype)
