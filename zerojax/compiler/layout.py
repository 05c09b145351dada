"""The devices of a step, and how one array is laid out over them. Only shapes are read."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from zerojax.errors import ConfigError
from zerojax.options import Options, Store
from zerojax.topology import data_mesh

_DATA_NAMES = ("replica", "data", "dp", "batch", "fsdp")


def with_auto_axes(mesh: Any) -> Any:
    """Placement is ours and XLA's to work out, not part of the arrays' types."""
    return (
        mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names)) if mesh.axis_names else mesh
    )


@dataclasses.dataclass(frozen=True)
class Devices:
    """A mesh, and what its axes are for.

    Attributes:
      data_axes: The batch is split over these.
      shard_axes: The data axes that state is sharded over.
    """

    mesh: Any  # a Mesh or an AbstractMesh
    data_axes: tuple[str, ...]
    shard_axes: tuple[str, ...]

    @classmethod
    def of(
        cls, mesh: Mesh | AbstractMesh | None = None, options: Options | None = None
    ) -> "Devices":
        """The roles of the axes of `mesh`, by default of all devices on one axis."""
        mesh = data_mesh() if mesh is None else mesh
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise ConfigError(
                f"mesh={mesh!r} is not a mesh. Pass jax.make_mesh((n,), ('data',)), or None."
            )
        names = tuple(mesh.axis_names)
        data = names if len(names) == 1 else tuple(name for name in names if name in _DATA_NAMES)
        if not data:
            raise ConfigError(
                f"None of the mesh's axes {names} is a data axis. "
                f"Give the axis that splits the batch one of the names {_DATA_NAMES}."
            )
        return cls(with_auto_axes(mesh), data, data)

    @property
    def count(self) -> int:
        """The number of parts that the batch is split into."""
        return math.prod(self.mesh.shape[name] for name in self.data_axes)

    @property
    def shards(self) -> int:
        """The number of parts that state is split into."""
        return math.prod(self.mesh.shape[name] for name in self.shard_axes)

    @property
    def model_axes(self) -> tuple[str, ...]:
        """The axes that belong to the user's own model parallelism."""
        sizes = self.mesh.shape
        return tuple(name for name in sizes if name not in self.data_axes and sizes[name] > 1)

    @functools.cached_property
    def platform(self) -> str:
        """One of "cpu", "gpu" and "tpu"."""
        if isinstance(self.mesh, Mesh):
            return self.mesh.devices.flat[0].platform
        return getattr(self.mesh.abstract_device, "platform", "cpu")

    @functools.cached_property
    def processes(self) -> int:
        """How many processes run the step: one for a mesh that is only compiled for."""
        if jax.process_count() == 1 or not isinstance(self.mesh, Mesh):
            return 1
        return len({device.process_index for device in self.mesh.devices.flat})

    def rows(self, axis: int | None) -> P:
        """The spec of an array that has the batch along `axis`."""
        return P() if axis is None else P(*[None] * axis, self.data_axes)

    def split(self, dim: int | None) -> P:
        """The spec of state that is sharded along `dim`."""
        return P() if dim is None else P(*[None] * dim, self.shard_axes)

    def pin(self, x: jax.Array, spec: P) -> jax.Array:
        """Places `x` over the data axes, and leaves the model axes to XLA."""
        if self.model_axes:
            spec = P(*[entry or P.UNCONSTRAINED for entry in (*spec, *[None] * x.ndim)[: x.ndim]])
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))

    def on_each(self, fn: Callable[..., Any], ins: Any, outs: Any) -> Callable[..., Any]:
        """`fn`, run by each device on its own part of arrays that have these specs."""
        manual = set(self.mesh.axis_names) - set(self.model_axes)
        return jax.shard_map(
            fn, mesh=self.mesh, in_specs=ins, out_specs=outs, axis_names=manual, check_vma=False
        )


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where an argument or a result lives between calls.

    Attributes:
      shape: The user's shape.
      stored_shape: The same, or one dimension padded so that it divides over the devices.
      dim: The dimension that ZeRO shards, if any.
      store: Where the shards are offloaded to, if they are.
    """

    shape: tuple[int, ...]
    stored_shape: tuple[int, ...]
    sharding: NamedSharding
    dim: int | None = None
    store: Store | None = None

    @classmethod
    def of(
        cls, shape: Sequence[int], dim: int | None, devices: Devices, model: Sequence[Any] = ()
    ) -> "Layout":
        """Sharded along `dim`, on top of the spec `model`, which names only model axes."""
        shape = tuple(shape)
        spec = [*model, *[None] * len(shape)][: len(shape)]
        if dim is not None:
            spec[dim] = devices.shard_axes
        while spec and spec[-1] is None:
            spec.pop()
        stored = padded_shape(shape, dim, devices.shards)
        return cls(shape, stored, NamedSharding(devices.mesh, P(*spec)), dim)

    @classmethod
    def default(cls, shape: Sequence[int], devices: Devices) -> "Layout":
        """The layout of a leaf whose step is not known yet."""
        large = math.prod(shape) >= Options.min_shard_size
        layers = (0,) if len(shape) > 2 else ()  # a stack that a scan will slice, most likely
        return cls.of(shape, choose_dim(shape, devices.shards, layers) if large else None, devices)

    def kept_in(self, store: Store | None) -> "Layout":
        """The same shards, in host memory, on disk, or for None on the devices."""
        kind = "pinned_host" if store == "host" else None
        sharding = NamedSharding(self.sharding.mesh, self.sharding.spec, memory_kind=kind)
        return dataclasses.replace(self, sharding=sharding, store=store)

    @property
    def on_device(self) -> "Layout":
        return self.kept_in(None) if self.store else self

    @property
    def local_devices(self) -> list[Any]:
        """In the mesh's order."""
        return list(self.sharding.mesh.local_devices or ())

    @property
    def is_padded(self) -> bool:
        return self.shape != self.stored_shape

    @property
    def size_per_device(self) -> int:
        return math.prod(self.sharding.shard_shape(self.stored_shape))


def choose_dim(shape: Sequence[int], shards: int, avoid: Collection[int] = ()) -> int | None:
    """The dimension to shard, or None if none is worth it.

    One that divides is best. Among equals it is the first, since gathering along any other
    dimension needs a transposing copy.
    """
    dims = [dim for dim, size in enumerate(shape) if size > 1 and dim not in avoid]
    if shards == 1 or not dims or 0 in shape:
        return None

    def waste(dim: int) -> int:
        return math.ceil(100 * (-shape[dim] % shards) / shape[dim])

    return min(dims, key=waste)


def padded_shape(shape: Sequence[int], dim: int | None, shards: int) -> tuple[int, ...]:
    return tuple(size + (-size % shards if i == dim else 0) for i, size in enumerate(shape))


def pad(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """`x` with zeros added at the ends, up to `shape`."""
    if x.shape == tuple(shape):
        return x
    widths = [(0, new - old, 0) for old, new in zip(x.shape, shape)]
    return lax.pad(x, jax.numpy.zeros((), x.dtype), widths)


def trim(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """The inverse of `pad`."""
    return x if x.shape == tuple(shape) else lax.slice(x, (0,) * x.ndim, shape)
