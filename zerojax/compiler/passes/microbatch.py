"""Builds the scan that runs some operations on one micro-batch after another.

Each device's rows are cut into as many pieces as there are micro-batches, so no row changes device.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from zerojax.compiler import rows
from zerojax.compiler.graph import Graph, Op, Phase, Value, cast, clone, constant, walk
from zerojax.options import DTYPES, Options

_COMBINE = {
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
    "reduce_prod": lax.mul,
}


@dataclasses.dataclass
class Loop:
    """One loop over the micro-batches.

    Attributes:
      members: The operations of `graph` to run in it.
      splits: Whether an operation that comes before it can be repeated on a micro-batch.
      partial: The values that are summed over the micro-batches.
      estimated: The values that are averaged over them.
    """

    graph: Graph
    members: list[Op]
    splits: Callable[[Op], bool]
    partial: Collection[Value]
    estimated: Collection[Value]
    options: Options
    devices: int

    def build(self) -> list[Op]:
        """The operations that replace `members`, and define the same values."""
        self._count = count = self.options.microbatches
        self._index = Value((), np.dtype(np.int32))
        self._renamed: dict[Value, Value] = {}
        self._body: list[Op] = []
        self._before: list[Op] = []
        self._after: list[Op] = []
        self._carries: list[tuple[Value, Value, Value, Value]] = []  # first, in, out, last
        self._stacks: list[tuple[Value, Value]] = []
        members = set(self.members)
        outside = [op for op in self.graph.ops if op not in members]
        escaping = {*self.graph.outputs, *(value for op in outside for value in op.reads)}
        for op in self._with_row_work(members):
            self._add(op)
            for out in op.outs if op in members else ():
                if out in escaping:
                    self._return(op, out)
        first, carry_in, carry_out, last = (
            map(list, zip(*self._carries)) if self._carries else ([], [], [], [])
        )
        body = Graph([*carry_in, self._index], self._body, carry_out + [y for y, _ in self._stacks])
        params = {"length": count, "reverse": False, "unroll": 1, "carries": len(first)}
        scan = Op(
            "scan",
            [*first, constant(np.arange(count), np.int32)],
            last + [stack for _, stack in self._stacks],
            params=params | {"microbatches": True},
            bodies=(body,),
            phase=Phase.BACKWARD,
            effectful=any(op.effectful for op in self.members),
        )
        return [*self._before, scan, *self._after]

    def _with_row_work(self, members: set[Op]) -> list[Op]:
        """`members`, and the earlier work on rows that is cheaper to repeat than to keep whole."""
        needed: set[Value] = set()
        chosen = []
        for op in reversed(self.graph.ops):
            if op in members or (not needed.isdisjoint(op.outs) and self.splits(op)):
                chosen.append(op)
                needed.update(value for value in op.reads if value.active)
        return chosen[::-1]

    def _shrunk(self, value: Value) -> Value:
        shape = [n // self._count if dim == value.axis else n for dim, n in enumerate(value.shape)]
        return value.like(shape)

    def _add(self, op: Op) -> None:
        consts = [v for inner in walk([op]) for v in inner.ins if v.const is not None]
        for value in (*op.reads, *consts):
            if value.axis is not None and value not in self._renamed:
                self._renamed[value] = piece = self._shrunk(value)
                take = functools.partial(_take, axis=value.axis, cuts=(self.devices, self._count))
                self._body.append(op.beside("microbatch", take, [value, self._index], [piece]))
        self._body.append(clone(op, self._renamed, self._shrunk))
        for original, inner in zip(walk([op]), walk(self._body[-1:])):
            rows.refit(inner)
            if inner.name == "random_bits" and inner.outs[0].active and not inner.ins[0].active:
                inner.ins, inner.params = [*inner.ins, self._index], {}
                inner.fn = functools.partial(_draw, op=original, cuts=(self.devices, self._count))

    def _return(self, op: Op, value: Value) -> None:
        """Makes `value` available after the loop."""
        piece, count = self._renamed[value], self._count
        if value.active:
            assert value.axis is not None
            stack = Value((count, *piece.shape), value.dtype, value.axis + 1, active=True)
            self._stacks.append((piece, stack))
            join = functools.partial(_join, axis=value.axis, devices=self.devices)
            self._after.append(op.beside("join_microbatches", join, [stack], [value]))
        elif op.name in _COMBINE and op.ins[0].active:
            combine = _COMBINE[op.name]

            def merge(best: Any, new: Any, index: Any) -> Any:
                return lax.select(index == 0, new, combine(best, new))

            self._carry(op, "merge", merge, [piece, self._index], value)
        elif value in self.partial or (value in self.estimated and value.is_float):
            # bfloat16 keeps 8 significant bits: a part under 1/256 of the total could round away.
            dtype = jnp.promote_types(value.dtype, np.float32) if value.is_float else value.dtype
            if op.phase is Phase.BACKWARD and dtype == np.float32:
                dtype = np.dtype(DTYPES[self.options.accumulator_dtype])
            wide, total = piece.like(dtype=dtype), value.like(dtype=dtype)
            self._body.append(cast(op, piece, wide))
            self._carry(op, "add", lax.add, [wide], total)
            if value not in self.partial:
                mean = total.like()
                self._after.append(op.beside("div", lambda x: x / count, [total], [mean]))
                total = mean
            self._after.append(cast(op, total, value))
        else:  # the same in every micro-batch
            self._carry(op, "last", lambda _, new: new, [piece], value)

    def _carry(
        self, op: Op, name: str, fn: Callable[..., Any], ins: list[Value], last: Value
    ) -> None:
        first, carry_in, carry_out = (last.like() for _ in range(3))
        first.zero = True
        zeros = functools.partial(jnp.zeros, last.shape, last.dtype)
        self._before.append(op.beside("accumulator", zeros, [], [first]))
        self._body.append(op.beside(name, fn, [carry_in, *ins], [carry_out]))
        self._carries.append((first, carry_in, carry_out, last))


def _take(x: jax.Array, index: jax.Array, *, axis: int, cuts: tuple[int, int]) -> jax.Array:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    size = x.shape[axis] // math.prod(cuts)
    piece = lax.dynamic_index_in_dim(x.reshape(*before, *cuts, size, *after), index, axis + 1)
    return piece.reshape(*before, cuts[0] * size, *after)


def _join(stack: jax.Array, *, axis: int, devices: int) -> jax.Array:
    count, *shape = stack.shape
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    pieces = stack.reshape(count, *before, devices, size // devices, *after)
    return jnp.moveaxis(pieces, 0, axis + 1).reshape(*before, count * size, *after)


def draws_exactly(op: Op) -> bool:
    """Whether a micro-batch can compute its own share of the whole batch's random bits."""
    return (
        jax.config.jax_threefry_partitionable
        and str(op.ins[0].dtype) == "key<fry>"
        and op.params["bit_width"] <= 32
        and op.outs[0].size < 2**32
    )


def _draw(key: jax.Array, index: jax.Array, *, op: Op, cuts: tuple[int, int]) -> jax.Array:
    """One micro-batch's part of the random bits `op`."""
    out, rank = op.outs[0], key.ndim
    assert op.fn is not None and out.axis is not None
    axis, (devices, count) = out.axis - rank, cuts
    whole = out.shape[rank:]
    shape = tuple(n // count if dim == axis else n for dim, n in enumerate(whole))
    if not draws_exactly(op):
        fold_in = jnp.vectorize(jax.random.fold_in) if rank else jax.random.fold_in
        return op.fn(fold_in(key, index), **(op.params | {"shape": shape}))
    # Threefry hashes each element's position, so the same positions give the same dropout masks.
    position = jnp.zeros(shape, np.uint32)
    for dim, size in enumerate(whole):
        along = lax.broadcasted_iota(np.uint32, shape, dim)
        if dim == axis:
            piece = size // (devices * count)
            along = (along // piece * count + index.astype(np.uint32)) * piece + along % piece
        position = position * np.uint32(size) + along
    words = jax.random.key_data(key).reshape(*key.shape, *[1] * len(shape), 2)
    operands = jnp.broadcast_arrays(words[..., 0], words[..., 1], np.uint32(0), position)
    high, low = threefry2x32_p.bind(*operands)
    return (high ^ low).astype(out.dtype)
