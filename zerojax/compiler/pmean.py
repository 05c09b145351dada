"""Steps written for `pmap`. They run on the whole batch, where `lax.pmean` has nothing left to do.

JAX traces `pmean` as a `psum` and a division by the axis size. Anything else that depends on the
axis would change its meaning on the whole batch, and is refused.
"""

from collections.abc import Callable
from typing import NoReturn

import numpy as np

from zerojax.compiler.flow import Flow
from zerojax.compiler.graph import CAST, Graph, Op, Value
from zerojax.compiler.trace import user_line
from zerojax.errors import StepError

# Sizes that a step is unlikely to divide by for a reason of its own.
_SIZES = (13, 17)


def without(traced: Callable[[int], Graph], axis_name: str, check: bool) -> Graph:
    """The graph that `traced(axis_size)` makes, with each `pmean` an identity."""
    graph = _strip(traced(_SIZES[0]), axis_name, _SIZES[0])
    if check:
        other = _strip(traced(_SIZES[1]), axis_name, _SIZES[1])
        for op, twin in zip(graph.walk(), other.walk()):
            if op.name != twin.name or not all(map(_same, op.ins, twin.ins)):
                _refuse(op, f"uses the size of the axis {axis_name!r}")
    return graph


def _same(value: Value, twin: Value) -> bool:
    if value.const is None or not isinstance(value.dtype, np.dtype):
        return value.shape == twin.shape
    return np.asarray(value.const).tobytes() == np.asarray(twin.const).tobytes()


def _strip(graph: Graph, axis_name: str, size: int) -> Graph:
    flow = Flow(graph)

    def divisions(value: Value) -> list[Op] | None:
        """The divisions by `size` that read `value`, if nothing else does."""
        found = []
        for op in flow.consumers(value):
            inner = divisions(op.outs[0]) if op.name == CAST else [op] if divides(op) else None
            if not inner:
                return None
            found += inner
        return found

    def divides(op: Op | None) -> bool:
        divisor = op.ins[1] if op and op.name == "div" else None
        while divisor and (source := flow.producer(divisor)) and source.name == CAST:
            divisor = source.ins[0]
        return divisor is not None and divisor.shape == () and divisor.const == size

    for op in flow.ops:
        axes = op.params.get("axis_name", op.params.get("axes", ()))
        if axis_name not in (axes if isinstance(axes, tuple | list) else (axes,)):
            continue
        if op.name != "psum" or op.params.get("axis_index_groups") is not None:
            _refuse(op, f"calls lax.{op.name} over the axis {axis_name!r}")
        for value, total in zip(op.ins, op.outs):
            # The derivative of a `pmean` divides first.
            before = flow.producer(value)
            paired = divisions(total) or ([before] if before and divides(before) else None)
            if not paired:
                _refuse(op, f"calls lax.psum over the axis {axis_name!r}")
            for division in paired:
                _make_identity(division, division.ins[:1])
        _make_identity(op, op.ins)
    return graph


def _make_identity(op: Op, ins: list[Value]) -> None:
    op.name, op.fn, op.params, op.ins = "copy", lambda *xs: xs, {}, ins


def _refuse(op: Op, what: str) -> NoReturn:
    raise StepError(
        f"{user_line(op)} {what}. A wrapped step sees the whole batch, so only lax.pmean keeps its "
        "meaning. Remove the call: a plain sum over the batch is already the total."
    )
