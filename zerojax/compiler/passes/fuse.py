"""Turns the updates of fused optimizers into kernels that run in place on each shard.

Takes a graph and the layout of its optimizer state. Leaves that share their scalars become one
operation, which also does the gradient's scaling, the addition to the weight and the skip; sums of
the same gradients' squares become one more. A leaf that does not fit keeps its plain arithmetic.
"""

import collections
import dataclasses
import graphlib
import heapq
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import pallas_kernels
from zerojax.compiler.fused_op import update_p
from zerojax.compiler.graph import Graph, Op, Value, prune
from zerojax.compiler.layout import Devices, Layout, pad, trim
from zerojax.compiler.passes.fuse_patterns import Factor, Matcher, Update, compute, scalars_in


def fuse(graph: Graph, devices: Devices, layouts: Mapping[Value, Layout]) -> dict[str, int]:
    """Edits `graph`, and returns how many leaves each backend updates.

    `layouts` has the layout of the graph's inputs. Leaves that were left alone count as "unfused".
    """
    total = sum(op.name == update_p.name for op in graph.walk())
    if not total:
        return {}
    mesh = devices.mesh
    device = mesh.devices.flat[0] if isinstance(mesh, Mesh) else mesh.abstract_device
    backend, matcher = pallas_kernels.backend_for(device), Matcher(graph)
    groups: dict[Any, list[Update]] = collections.defaultdict(list)
    for op in graph.ops:
        # A moment with a layout is an input, so a leaf's second update in one step never joins
        # the first one's group.
        if op.name == update_p.name and (found := matcher.update(op)) and found.old[1] in layouts:
            groups[op.params["rule"], found.hyper, found.scale, found.guard].append(found)
    squares = collections.defaultdict(list)
    for op, array, factor in matcher.squares():
        squares[array].append((op, factor))

    counts: collections.Counter[str] = collections.Counter()
    replaced: dict[Op, list[Op]] = {}
    for group in groups.values():
        shards = _Shards(mesh, backend, [layouts[update.old[1]] for update in group])
        replaced |= {op: [] for update in group for op in update.ops}
        replaced[group[0].ops[0]] = _update_ops(group, shards)
        replaced |= _square_ops(group, shards, squares)
        counts.update(shards.backends(group))
    if ops := _in_order([new for op in graph.ops for new in replaced.get(op, [op])]):
        graph.ops = ops
        prune(graph)
    else:
        counts.clear()
    counts["unfused"] = total - counts.total()
    return dict(+counts)


@dataclasses.dataclass(frozen=True)
class _Shards:
    """The leaves of one group, as each device sees them."""

    mesh: Any
    backend: pallas_kernels.Backend
    layouts: Sequence[Layout]

    @property
    def copies(self) -> list[int]:
        """For each leaf, how many devices hold the same part of it."""
        return [
            self.mesh.size * x.size_per_device // max(1, math.prod(x.stored_shape)) or 1
            for x in self.layouts
        ]

    @property
    def axis_name(self) -> Any:
        """The axes to add the leaves' sums over: None if every device has all of every leaf."""
        return self.mesh.axis_names if min(self.copies) < self.mesh.size else None

    def backends(self, group: Sequence[Update]) -> list[str]:
        """The launcher of each leaf."""
        return [
            self.backend.name
            if self.backend.takes(x.size_per_device, [v.dtype for v in (u.grad, *u.old)])
            else "xla"
            for u, x in zip(group, self.layouts)
        ]

    def run(self, fn: Callable[..., Any], scalars: Any, trees: Any, sharded_results: int) -> Any:
        """`fn(scalars, *trees)` on each device. It returns lists of leaves, or else sums."""
        specs = [x.sharding.spec for x in self.layouts]
        stored = [[pad(a, x.stored_shape) for a, x in zip(tree, self.layouts)] for tree in trees]
        # Every axis is manual, the user's too: XLA cannot partition a kernel and would gather.
        return jax.shard_map(
            fn,
            mesh=self.mesh,
            in_specs=(P(), *[specs] * len(trees)),
            out_specs=(specs,) * sharded_results or P(),
            check_vma=False,
        )(scalars, *stored)


def _update_ops(group: Sequence[Update], shards: _Shards) -> list[Op]:
    first, source = group[0], group[0].ops[0]
    scalars = [*first.hyper, *scalars_in(first.scale), *(first.guard or ())[:1]]
    arrays = [value for u in group for value in (u.old[0], u.grad, *u.old[1:])]

    def on_device(values: Any, *trees: Any) -> Any:
        known = dict(zip(scalars, values))
        return pallas_kernels.update_in_place(
            source.params["rule"],
            pallas_kernels.Hyper(*(known[value] for value in first.hyper)),
            *trees,
            backend=shards.backend,
            decayed=[update.ops[0].params["decayed"] for update in group],
            grad_scale=compute(first.scale, known),
            apply=first.guard and known[first.guard.flag] == first.guard.keep_if,
            axis_name=shards.axis_name,
            copies=shards.copies,
        )

    def run(*args: Any) -> list[jax.Array]:
        trees = [args[len(scalars) + k :: 4] for k in range(4)]
        results = shards.run(on_device, args[: len(scalars)], trees, 3)
        return [trim(a, x.shape) for *leaf, x in zip(*results, shards.layouts) for a in leaf]

    outs = [value for update in group for value in update.new]
    ops = [source.beside("fused_optimizer", run, [*scalars, *arrays], outs)]
    # Whoever else reads the unguarded state, an EMA say, is itself discarded on a skipped step.
    for update in group:
        for new, unguarded in zip(update.new, update.unguarded):
            ops.append(source.beside("copy", lambda x: x, [new], [unguarded]))
    return ops


def _square_ops(
    group: Sequence[Update], shards: _Shards, squares: dict[Value, list[tuple[Op, Factor]]]
) -> dict[Op, list[Op]]:
    """Replaces the sums of the group's gradients' squares, and takes them out of `squares`."""
    summed = {u.grad: x for u, x in zip(group, shards.layouts) if u.grad in squares}
    if not summed:
        return {}
    shards = dataclasses.replace(shards, layouts=list(summed.values()))

    def on_device(_: Any, grads: Any) -> jax.Array:
        sums = pallas_kernels.sums_of_squares(grads, backend=shards.backend)
        if shards.axis_name is None:
            return sums
        return lax.psum(sums / np.array(shards.copies, np.float32), shards.axis_name)

    totals = Value((len(summed),), np.result_type(np.float32, *(grad.dtype for grad in summed)))

    def pick(op: Op, index: int, factor: Factor) -> Op:
        scalars = scalars_in(factor)

        def run(sums: jax.Array, *values: Any) -> jax.Array:
            total = lax.index_in_dim(sums, index, keepdims=False)
            if factor is not None:
                total = total * compute(factor, dict(zip(scalars, values))) ** 2
            return total.astype(op.outs[0].dtype)

        return op.beside("fused_square", run, [totals, *scalars], op.outs)

    replaced = {
        op: [pick(op, index, factor)]
        for index, grad in enumerate(summed)
        for op, factor in squares.pop(grad)
    }
    first = next(iter(replaced))
    run_all = lambda *grads: shards.run(on_device, (), [grads], 0)  # noqa: E731
    replaced[first].insert(0, first.beside("fused_squares", run_all, list(summed), [totals]))
    return replaced


def _in_order(ops: Sequence[Op]) -> list[Op] | None:
    """`ops` with each delayed until its operands exist, or None if grouping made a cycle."""
    writer = {value: i for i, op in enumerate(ops) for value in op.outs}
    sorter = graphlib.TopologicalSorter(
        {i: [writer[value] for value in op.reads if value in writer] for i, op in enumerate(ops)}
    )
    for earlier, later in itertools.pairwise(i for i, op in enumerate(ops) if op.effectful):
        sorter.add(later, earlier)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return None
    ordered, ready = [], []
    while sorter.is_active():
        for i in sorter.get_ready():
            heapq.heappush(ready, i)
        ordered.append(ops[ready[0]])
        sorter.done(heapq.heappop(ready))
    return ordered
