"""Stands between the gradients and the user's optimizer: measures, clips and skips.

One read-only pass gives each gradient's squared norm. The global norm, whether it is finite, and
the first leaf that is not, all come from those few numbers. Everything stays on the devices.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from zerojax import ledger
from zerojax.compiler import collectives
from zerojax.compiler.analysis import Analysis, Input
from zerojax.compiler.classify import BACKWARD, Role
from zerojax.compiler.flow import Edge, Flow, Link
from zerojax.compiler.graph import CAST, Graph, Op, Phase, Value, redefine, sort
from zerojax.distributed.arrays import is_key
from zerojax.errors import StepError
from zerojax.options import Options

NORMS = "squared_norms"
_F32 = np.dtype(np.float32)


@dataclasses.dataclass
class Guard:
    """The step's own state, as two more inputs and outputs of the graph (see `ledger`).

    Attributes:
      scale: The loss scale to apply, unless there is none or the step has its own.
      checked: What each position of the finiteness check is called.
      finite: Whether the update is applied, if the step skips any.
    """

    scale: Value | None = None
    checked: list[str] = dataclasses.field(default_factory=list)
    finite: Value | None = None

    def unless_skipped(self, graph: Graph, old: Value, new: Value) -> Value:
        """`new`, or on a skipped step `old`."""

        def select(finite: Any, old: Any, new: Any) -> Any:
            return lax.select_n(finite, old.astype(new.dtype), new)

        if self.finite is None:
            return new
        return _emit(graph, "select_n", select, [self.finite, old, new], new.shape, new.dtype)


def apply(analysis: Analysis, options: Options, random: Collection[Value]) -> Guard:
    """`random` holds the inputs that are known to be random state."""
    graph, flow, guard = analysis.graph, Flow(analysis.graph), Guard()
    top = {out for op in graph.ops for out in op.outs}
    receiver = _Receiver(flow)
    groups = receiver.follow(analysis.gradients)
    reachable = bool(groups) and all(value in top for group in groups for value in group)
    if options.clip_norm and not reachable:
        raise StepError(
            "clip_norm needs the whole batch's gradients on their way to the optimizer, but this "
            "step updates inside a loop or branch, or sums per-example gradients itself. Chain "
            "optax.clip_by_global_norm before the optimizer instead."
        )
    state = [Value(array.shape, array.dtype) for array in ledger.initial(options)]
    graph.inputs += state
    scaled = options.precision == "fp16" and not receiver.scales
    if scaled:
        guard.scale = Value((), _F32)
        graph.ops.insert(0, Op("loss_scale", state[:1], [guard.scale], ledger.loss_scale))
    replaced = [item for item in analysis.inputs if item.replaced and item.output is not None]
    if reachable:
        guard.checked = _names(groups, flow, graph, replaced)
        squares = [_measure(graph, flow, group, options.clip_norm) for group in groups]
    else:  # a gradient that is not finite makes the new state so
        inexact = [item for item in replaced if item.value.is_float]
        guard.checked = [f"the new {item.name}" for item in inexact]
        results = [graph.outputs[i] for item in inexact if (i := item.output) is not None]
        squares = [_emit(graph, NORMS, _squares, results, (len(results),), _F32)]
    carried = {item.output for item in analysis.inputs}
    updated = flow.downstream(value for group in analysis.gradients for value in group)
    losses = [v for i, v in enumerate(graph.outputs) if i not in carried and v not in updated]
    losses = [value for value in losses if value.is_float and not value.shape]

    def record(floats: Any, counts: Any, *values: Any) -> tuple[Any, Any]:
        norms, forward = jnp.concatenate(values[: len(squares)]), values[len(squares) :]
        return ledger.advance(floats, counts, norms, forward, options, scaled, reachable)

    new_state = [value.like() for value in state]
    graph.ops.append(
        Op("ledger", [*state, *squares, *losses], new_state, record, phase=Phase.UPDATE)
    )
    if options.skips:
        guard.finite = _emit(graph, "all_finite", _all_finite, squares, (), np.dtype(bool))
        exempt = _own_scale_state(flow, graph, replaced, receiver.scales)
        for item in replaced:
            advances = item.value in random or item.value in exempt or _is_key(item.value, flow)
            if not advances and (i := item.output) is not None:
                graph.outputs[i] = guard.unless_skipped(graph, item.value, graph.outputs[i])
    graph.outputs += new_state
    sort(graph)
    return guard


def _emit(graph: Graph, name: str, fn: Any, ins: Sequence[Value], shape: Any, dtype: Any) -> Value:
    graph.ops.append(Op(name, list(ins), [Value(shape, dtype)], fn, phase=Phase.UPDATE))
    return graph.ops[-1].outs[0]


def _squares(*arrays: Any) -> Any:
    return collectives.squares(arrays)


def _all_finite(*squares: Any) -> Any:
    return jnp.isfinite(sum(map(jnp.sum, squares)))


def _measure(graph: Graph, flow: Flow, group: list[Value], limit: float | None) -> Value:
    """The squared norms of one backward pass's gradients, which are then clipped to `limit`."""
    if limit is None:
        return _emit(graph, NORMS, _squares, group, (len(group),), _F32)
    raw = [redefine(op, value) for value in group if (op := flow.producer(value))]
    squares = _emit(graph, NORMS, _squares, raw, (len(group),), _F32)

    def factor(squares: Any) -> Any:  # DeepSpeed's formula
        return 1 / jnp.maximum(1, (jnp.sqrt(squares.sum()) + 1e-6) / limit)

    multiplier = _emit(graph, "clip_factor", factor, [squares], (), _F32)
    for unclipped, value in zip(raw, group):
        graph.ops.append(Op("mul", [unclipped, multiplier], [value], _times, phase=Phase.UPDATE))
    return squares


def _times(x: Any, factor: Any) -> Any:
    return (x * factor).astype(x.dtype)


def _is_key(value: Value, flow: Flow) -> bool:
    return is_key(value) or any(op.name == "random_wrap" for op in flow.consumers(value))


def _between_scalars(edge: Edge) -> bool:
    return not edge.src.shape and not edge.dst.shape


def _own_scale_state(
    flow: Flow, graph: Graph, replaced: list[Input], scales: Collection[Value]
) -> Collection[Value]:
    """The step's own loss scale and its counters, which must react to the overflow."""
    new = [
        graph.outputs[i]
        for item in replaced
        if item.value in scales
        if (i := item.output) is not None
    ]
    return flow.upstream(new, _between_scalars)


def _names(groups: list[list[Value]], flow: Flow, graph: Graph, state: list[Input]) -> list[str]:
    """Each gradient, by the parameter that it updates."""
    owners = {graph.outputs[i]: item for item in state if (i := item.output) is not None}
    names = []
    for value in (value for group in groups for value in group):
        near = flow.downstream([value], lambda edge: edge.src.size == edge.dst.size > 1)
        found = [owners[v] for v in near if v in owners] or [
            owners[v] for v in flow.downstream([value]) if v in owners and v.shape == value.shape
        ]
        found.sort(key=lambda item: item.role is not Role.PARAMETER)
        names.append(f"the gradient of {found[0].name if found else f'shape {value.shape}'}")
    return names


class _Receiver:
    """Follows gradients through the step's own preparations, up to its optimizer.

    Attributes:
      scales: The scalars that make up the step's own loss scale, if it has one.
    """

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.scales: set[Value] = set()

    def follow(self, groups: list[list[Value]]) -> list[list[Value]]:
        known = {value for group in groups for value in group}
        owner: dict[Value, int] = {}
        for index, group in enumerate(groups):
            for value in group:
                while (later := self._next(value, known)) is not None:
                    known.add(value := later)
                owner[value] = index
        # Gradients that are added to those of a later pass end where those end.
        ends = {value: index for value, index in owner.items() if self._next(value, known) is None}
        merged = [
            [value for value, i in ends.items() if i == index] for index in range(len(groups))
        ]
        return [group for group in merged if group]

    def _next(self, value: Value, known: Collection[Value]) -> Value | None:
        edges = [edge for edge in self.flow.out_of[value] if edge.link is not Link.LOOP]
        if len(edges) != 1 or edges[0].op.phase in BACKWARD:
            return None
        op, out = edges[0].op, edges[0].dst
        others = [other for other in op.ins if other is not value]
        if edges[0].link is not None:  # out of the step's own accumulation loop
            return out if op.name == "scan" and out in op.outs[: op.params["carries"]] else None
        if op.name in (CAST, "copy"):
            return out if out.is_float else None
        if op.name in ("add", "add_any") and others:
            return out if others[0] in known or self._starts_at_zero(others[0]) else None
        if op.name in ("div", "mul") and others and not others[0].shape:
            averages = op.name == "div" and op.ins[0] is value
            if self._is_own_scale(others[0], op.name) or averages:
                return out
        return None

    def _starts_at_zero(self, carry: Value) -> bool:
        edges = self.flow.into[carry]
        return any(edge.link is Link.LOOP for edge in edges) and edges[0].src.zero

    @functools.cached_property
    def _seed_factors(self) -> Collection[Value]:
        """The scalars that the loss was multiplied by."""
        products = [op for op in self.flow.ops if op.phase is Phase.BACKWARD and op.name == "mul"]
        factors = [value for op in products if not op.outs[0].shape for value in op.ins]
        return self.flow.upstream(factors, _between_scalars)

    def _is_own_scale(self, scalar: Value, how: str) -> bool:
        """Whether applying `scalar` to a gradient undoes a factor of the loss."""
        sources = self.flow.upstream([scalar], _between_scalars)
        shared = {
            value
            for value in sources
            if value.is_float and isinstance(self.flow.definer.get(value), Graph)
            if value in self._seed_factors
        }
        for value in sources:
            if value.const is not None and value.is_float and value.const:
                factor = float(value.const) if how == "div" else 1 / float(value.const)
                # A small factor is the weight of a loss term, and its inverse a learning rate.
                seeds = [float(v.const) for v in self._seed_factors if v.const is not None]
                if factor >= 128 and any(math.isclose(factor, seed) for seed in seeds):
                    shared.add(value)
        self.scales |= shared
        return bool(shared)
