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


@functools.partial(jax.jit, static_argnames=("devices", "dim"))
def gather(x: jax.Array, *, devices: Devices, dim: int) -> jax.Array:
    """`x`, which is sharded along `dim`, whole on every device."""

    def on_device(shard: jax.Array) -> jax.Array:
        if devices.platform == "cpu" and shard.dtype.itemsize == 2:
            # The CPU backend would widen half-precision floats to send them.
            bits = lax.bitcast_convert_type(shard, jnp.uint16)
            whole = lax.all_gather(bits, devices.shard_axes, axis=dim, tiled=True)
            return lax.bitcast_convert_type(whole, shard.dtype)
        return lax.all_gather(shard, devices.shard_axes, axis=dim, tiled=True)

    padded = pad(x, padded_shape(x.shape, dim, devices.shards))
    return trim(devices.on_each(on_device, devices.split(dim), P())(padded), x.shape)


@functools.partial(jax.jit, static_argnames=("devices", "dim"))
def reduce(parts: jax.Array, *, devices: Devices, dim: int | None) -> jax.Array:
    """The sum of `parts`, one from each device, sharded along `dim`."""
    shape = parts.shape[1:]

    def on_device(part: jax.Array) -> jax.Array:
        total, rest = part[0], devices.data_axes
        if dim is not None:
            total = pad(total, padded_shape(shape, dim, devices.shards))
            total = lax.psum_scatter(total, devices.shard_axes, scatter_dimension=dim, tiled=True)
            rest = tuple(name for name in rest if name not in devices.shard_axes)
        return lax.psum(total, rest) if rest else total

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
