"""The collectives that zerojax places itself, as functions of whole arrays.

They are explicit because XLA, given only shardings, picks an all-reduce on CPU and may gather a
weight before it is cast. Each is jitted, so that a model's layers share one trace.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from zerojax.compiler.layout import Devices, pad, padded_shape, trim

_LAYER_ELEMENTS = 1 << 20  # enough to be worth a collective of its own


def _by_layer(
    along: Callable[..., jax.Array], x: jax.Array, dim: int, size: int, into: Any = None
) -> jax.Array:
    """Runs a collective over a stack of `size` elements one layer at a time, if they are large.

    On any dimension but the first, XLA would make a transposed copy of the whole stack.
    """
    if dim == 0 or x.ndim < 3 or size // len(x) < _LAYER_ELEMENTS:
        return along(x, dim)
    if into is None:
        return lax.map(lambda layer: along(layer, dim - 1), x)
    return lax.fori_loop(0, len(x), lambda i, out: out.at[i].set(along(x[i], dim - 1)), into)


@functools.partial(jax.jit, static_argnames=("devices", "dim"))
def gather(x: jax.Array, into: jax.Array | None = None, *, devices: Devices, dim: int) -> jax.Array:
    """`x`, which is sharded along `dim`, whole on every device. It may overwrite `into`."""

    def along(shard: jax.Array, dim: int) -> jax.Array:
        if devices.platform == "cpu" and shard.dtype.itemsize == 2:
            # The CPU backend would widen half-precision floats to send them.
            bits = lax.bitcast_convert_type(shard, jnp.uint16)
            whole = lax.all_gather(bits, devices.shard_axes, axis=dim, tiled=True)
            return lax.bitcast_convert_type(whole, shard.dtype)
        return lax.all_gather(shard, devices.shard_axes, axis=dim, tiled=True)

    def on_device(shard: jax.Array, into: Any) -> jax.Array:
        return _by_layer(along, shard, dim, x.size, into)

    padded = pad(x, padded_shape(x.shape, dim, devices.shards))
    fits = into is not None and (into.shape, into.dtype) == (padded.shape, x.dtype)
    run = devices.on_each(on_device, (devices.split(dim), P()), P())
    return trim(run(padded, into if fits else None), x.shape)


@functools.partial(jax.jit, static_argnames=("devices", "dim"))
def reduce(parts: jax.Array, *, devices: Devices, dim: int | None) -> jax.Array:
    """The sum of `parts`, one from each device, sharded along `dim`."""
    shape = parts.shape[1:]

    def along(part: jax.Array, dim: int) -> jax.Array:
        return lax.psum_scatter(part, devices.shard_axes, scatter_dimension=dim, tiled=True)

    def on_device(part: jax.Array) -> jax.Array:
        total, rest = part[0], devices.data_axes
        if devices.platform == "cpu" and devices.model_axes and total.dtype == jnp.bfloat16:
            total = total.astype(jnp.float32)  # XLA would do so too, but aborts in the attempt
        if dim is not None:
            total = pad(total, padded_shape(shape, dim, devices.shards))
            total = _by_layer(along, total, dim, total.size)
            rest = tuple(name for name in rest if name not in devices.shard_axes)
        return (lax.psum(total, rest) if rest else total).astype(part.dtype)

    return trim(devices.on_each(on_device, devices.rows(0), devices.split(dim))(parts), shape)


@functools.partial(jax.jit, static_argnames=("fn", "params", "axes", "devices"))
def local_sum(
    *operands: jax.Array,
    fn: Callable[..., Any],
    params: tuple[tuple[str, Any], ...],
    axes: tuple[int | None, ...],
    devices: Devices,
) -> jax.Array:
    """Each device's result of a sum over rows, on its own rows. Nothing is sent."""

    def on_device(*local: jax.Array) -> jax.Array:
        return fn(*local, **dict(params))[None]

    return devices.on_each(on_device, tuple(map(devices.rows, axes)), devices.rows(0))(*operands)


def squares(arrays: Sequence[jax.Array]) -> jax.Array:
    """The sum of squares of each array."""
    return jnp.stack([jnp.sum(jnp.square(x.astype(jnp.float32))) for x in arrays])


def squared_norms(
    arrays: Sequence[jax.Array], dims: Sequence[int | None], devices: Devices
) -> jax.Array:
    """`squares`, with one collective for all the arrays that are sharded along `dims`."""
    if all(dim is None for dim in dims):
        return squares(arrays)

    def on_device(*local: jax.Array) -> jax.Array:
        totals = squares(local)
        sharded = jnp.array([dim is not None for dim in dims])
        return jnp.where(sharded, lax.psum(totals, devices.shard_axes), totals)

    padded = [pad(x, padded_shape(x.shape, dim, devices.shards)) for x, dim in zip(arrays, dims)]
    return devices.on_each(on_device, tuple(map(devices.split, dims)), P())(*padded)
