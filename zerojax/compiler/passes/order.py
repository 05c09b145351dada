"""Holds XLA to the order in which backward was written, where another would cost memory.

Nothing waits for a weight's gradient until the update, so XLA is free to put each off, and to keep
what it is made from. Barriers tie it to the backward work that follows.
"""

from zerojax.compiler.graph import (
    BARRIER,
    PRODUCTS,
    Edits,
    Graph,
    Op,
    Phase,
    Value,
    barrier,
    sort,
    substitute,
)
from zerojax.compiler.passes import gather, reduce


def finish_each_checkpoint(graph: Graph) -> None:
    """Makes the gradients of one recomputed block before the next block is recomputed."""
    made: list[Value] = []
    renamed: dict[Value, Value] = {}
    barriers: list[tuple[Op, list[Value]]] = []
    totals = _Totals()
    for op in graph.ops:
        if totals.feed_the_batch(op):
            made = []
        if op.phase is not Phase.BACKWARD:
            continue
        if op.name in (*PRODUCTS, reduce.LOCAL_SUM) and _sums_rows(op):
            made.append(op.outs[0])
            totals.update(op.outs)
        elif op.name == BARRIER and len(op.ins) > 1 and made:
            barriers.append((op, made))
            renamed.update((value, value.like()) for value in made)
            made = []
    _rename(graph, renamed)
    for op, values in barriers:
        op.ins, op.outs = op.ins + values, op.outs + [renamed[value] for value in values]
    if barriers:
        sort(graph)


def _sums_rows(op: Op) -> bool:
    return any(value.active for value in op.ins) and not op.outs[0].active


class _Totals(set[Value]):
    """Sums over the batch, and what has been computed from them so far."""

    def feed_the_batch(self, op: Op) -> bool:
        """Work on rows that needs a total cannot also come before a barrier that holds it."""
        if self.isdisjoint(op.reads):
            return False
        self.update(out for out in op.outs if not out.active)
        return any(out.active for out in op.outs)


def _rename(graph: Graph, renamed: dict[Value, Value]) -> None:
    """XLA drops an operand of a barrier unless the readers go through the barrier."""
    substitute(graph.ops, renamed)
    graph.outputs = [renamed.get(value, value) for value in graph.outputs]


def reduce_promptly(graph: Graph) -> None:
    """Makes backward wait for the reductions that it started a bucket ago."""
    sizes = [op.outs[0].nbytes for op in graph.ops if op.name == reduce.REDUCE]
    limit = min(gather.BUCKET_BYTES, max(sizes, default=0))
    started: list[Value] = []
    due: list[Value] = []
    renamed: dict[Value, Value] = {}
    edits, cotangents, totals = Edits(), set(), _Totals()
    for op in graph.ops:
        if totals.feed_the_batch(op):
            due, started = [], []
        if op.name == reduce.REDUCE:
            totals.update(op.outs)
            started.append(op.outs[0])
        elif op.name in PRODUCTS and sum(value.nbytes for value in started) >= max(limit, 1):
            anchor = next((i for i, value in enumerate(op.ins) if value in cotangents), None)
            if anchor is not None:
                if due:
                    tie = barrier(op, [op.ins[anchor], *due], gather.TIE)
                    op.ins[anchor] = tie.outs[0]
                    renamed.update(zip(due, tie.outs[1:]))
                    edits.before(op, tie)
                due, started = started, []
        if op.phase is Phase.BACKWARD:
            cotangents.update(out for out in op.outs if out.active)
    _rename(graph, renamed)
    edits.apply(graph)
    sort(graph)
