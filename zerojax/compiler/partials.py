"""Follows a sum over a part of the batch for as long as the other parts can still be added later.

That holds through linear operations. Accumulation uses it to keep one running total for each
gradient, and partitioning to send each gradient once.
"""

from collections.abc import Callable, Collection

import numpy as np

from zerojax.compiler.graph import CAST, Graph, Op, Value

REARRANGING = frozenset({"transpose", "reshape", "squeeze", "copy", CAST, "sharding_constraint"})
_SELECTING = frozenset({"slice", "dynamic_slice", "gather", "rev"})
_UNARY = REARRANGING | _SELECTING | {"neg", "broadcast_in_dim", "reduce_sum", "cumsum"}
# The operands that are added up or placed side by side: each must be a part too, or zero.
_ADDITIVE = {
    **dict.fromkeys(("add", "add_any", "sub", "concatenate", "stack", "pad"), slice(None)),
    "select_n": slice(1, None),
    "dynamic_update_slice": slice(2),
    "scatter-add": slice(0, None, 2),
}

Follow = Callable[[Op, Value], bool]


def find(graph: Graph, sums: Collection[Op], follow: Follow) -> set[Value]:
    """The values, at any depth, whose true value is the total of their values on the parts.

    Args:
      sums: The operations that start such values.
      follow: Whether to go on to this result of this operation, if it is linear.
    """
    return _walk(graph, set(), sums, follow)


def _walk(graph: Graph, found: set[Value], sums: Collection[Op], follow: Follow) -> set[Value]:
    for op in graph.ops:
        if op in sums:
            found.update(op.outs)
        elif op.name == "scan":
            found |= _scan(op, found, sums, follow)
        elif op.bodies:
            for body in op.bodies:
                found |= _walk(body, set(), sums, follow)
            for i, out in enumerate(op.outs if op.name == "cond" else ()):
                if _additive([body.outputs[i] for body in op.bodies], found) and follow(op, out):
                    found.add(out)
        elif not found.isdisjoint(op.ins) and _is_linear(op, found) and follow(op, op.outs[0]):
            found.update(op.outs)
    return found


def _scan(op: Op, outer: set[Value], sums: Collection[Op], follow: Follow) -> set[Value]:
    body, carries = op.bodies[0], op.params["carries"]
    totals = [i for i in range(carries) if op.ins[i].zero or op.ins[i] in outer]
    totals = [i for i in totals if not op.outs[i].active and follow(op, op.outs[i])]
    while True:
        found = _walk(body, {body.inputs[i] for i in totals}, sums, follow)
        kept = [i for i in totals if body.outputs[i] in found]
        if _is_read_whole(body, {body.inputs[i] for i in kept}, found):  # rarely: a walk for each
            kept = [i for i in kept if not _is_read_whole(body, {body.inputs[i]}, found)]
        if kept == totals:
            break
        totals = kept
    stacked = [i for i in range(carries, len(op.outs)) if body.outputs[i] in found]
    return found | {op.outs[i] for i in totals + stacked if follow(op, op.outs[i])}


def _is_read_whole(body: Graph, carries: set[Value], found: set[Value]) -> bool:
    """Whether the body needs the total of a running sum, which it then has to be."""
    reached = set(carries)
    for op in body.ops:
        if not reached.isdisjoint(op.reads):
            if reached & misused(op, found):
                return True
            reached.update(op.outs)
    return False


def misused(op: Op, found: Collection[Value]) -> set[Value]:
    """The parts that `op` reads as if they were totals."""
    if op.name == "scan":
        carries = op.params["carries"]
        passed = [v for v, out in zip(op.ins[:carries], op.outs) if out not in found]
        return {v for v in (*passed, *op.reads[carries:]) if v in found}
    if not op.bodies and op.outs and op.outs[0] in found:
        return set()
    return {value for value in op.reads if value in found}


def _additive(values: Collection[Value], found: Collection[Value]) -> bool:
    return any(v in found for v in values) and all(v in found or v.zero for v in values)


def _is_linear(op: Op, found: Collection[Value]) -> bool:
    if any(value.active for value in (*op.ins, *op.outs)):
        return False
    parts = [i for i, value in enumerate(op.ins) if value in found]
    if op.name in _ADDITIVE:
        operands = op.ins[_ADDITIVE[op.name]]
        return _additive(operands, found) and len(parts) == sum(v in found for v in operands)
    if op.name in ("mul", "dot_general"):
        return len(parts) == 1
    if op.name == CAST or op.name == "div":  # rounding to an integer is not linear
        return parts == [0] and op.outs[0].is_float
    if op.name == "gather" and op.params["mode"].name == "FILL_OR_DROP":
        return parts == [0] and not np.nan_to_num(op.params["fill_value"] or 0)  # once a part
    return op.name in _UNARY and parts == [0]
