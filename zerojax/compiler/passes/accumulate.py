"""Runs the work on the batch in micro-batches, with the result of the whole batch.

The graph is cut where the batch is summed away. What depends on no weight, such as a count of
tokens, runs first on the whole batch. The rest of the work on rows runs in a scan, with smaller
shapes but the whole batch's constants, and its sums are added up. What follows them runs once.
Masked means, L2 terms and the user's own clipping then need no special case.
"""

import dataclasses
from collections.abc import Collection
from typing import NoReturn

from zerojax.compiler import partials, rows
from zerojax.compiler.analysis import Analysis
from zerojax.compiler.classify import BACKWARD, Role
from zerojax.compiler.flow import Flow
from zerojax.compiler.graph import (
    PRODUCTS,
    Edits,
    Graph,
    Op,
    Phase,
    Value,
    prune,
    redefine,
    sort,
    walk,
)
from zerojax.compiler.passes.microbatch import Loop, draws_exactly
from zerojax.compiler.rows import Kind
from zerojax.compiler.trace import user_line
from zerojax.errors import StepError
from zerojax.options import Options

_REDUCING = (Kind.SUM, Kind.EXTREME)


def apply(analysis: Analysis, options: Options, devices: int) -> None:
    if analysis.obstacle:
        raise StepError(
            f"microbatches={options.microbatches} cannot split this step: {analysis.obstacle}. "
            "Take the batch size from the batch's own shape, or use microbatches=1."
        )
    graph, parts = analysis.graph, devices * options.microbatches
    study = _Study(analysis, parts)
    estimates: list[Value] = []
    if options.microbatch_statistics:
        statistics = study.statistics()
        estimates = _estimate_statistics(study, options.microbatches)
        study = _Study(analysis, parts, statistics)
    study.refuse_mixing()
    members = study.assign()
    estimated = study.flow.downstream(estimates)
    inside = {op for ops in members for op in ops}
    loops = [
        Loop(graph, ops, study.splits, study.partial, estimated, options, devices).build()
        for ops in members
    ]
    last = {ops[-1]: loop for ops, loop in zip(members, loops)}
    graph.ops = [new for op in graph.ops for new in (last.get(op, []) if op in inside else [op])]
    if not sort(graph):
        _refuse(members[0][0], "starts work that needs a result of its own over the whole batch")
    prune(graph)


def _refuse(op: Op, what: str, way_out: str = "") -> NoReturn:
    raise StepError(
        f"This step cannot be split into micro-batches without changing its result: `{op.name}` "
        f"at {user_line(op)} {what}. Use microbatches=1 (remat='layers' also saves memory)"
        f"{way_out}."
    )


def _estimate_statistics(study: "_Study", count: int) -> list[Value]:
    """Lets each micro-batch's sum stand for the whole batch's."""
    edits, estimates = Edits(), []
    for op in study.statistics():
        estimates.append(out := op.outs[0])
        if study.kinds[op] is Kind.SUM:
            edits.after(op, op.beside("mul", lambda x: x * count, [redefine(op, out)], [out]))
    edits.apply(study.graph)
    return estimates


@dataclasses.dataclass(eq=False)
class _Group:
    """Operations that share activations, and so one loop. Merged groups point to one root."""

    parent: "_Group | None" = None

    def root(self) -> "_Group":
        group = self
        while group.parent:
            group = group.parent
        self.parent = group if group is not self else None
        return group


class _Study:
    """Which operations go into which loop, and whether that is exact.

    Attributes:
      learned: The values that depend on the model.
      heavy: The activations that backward or a product needs. These must be in a loop.
      feeding: The values with no batch axis that those activations are computed from.
      partial: The values that hold one micro-batch's share of a total.
    """

    def __init__(self, analysis: Analysis, parts: int, local: Collection[Op] = ()) -> None:
        self.graph = graph = analysis.graph
        self.flow = flow = Flow(graph)
        self.kinds = {op: rows.kind(op, parts) for op in flow.ops if not op.bodies}
        self.kinds.update(dict.fromkeys(local, Kind.ROWS))
        self.top = set(graph.ops)
        products = [
            op for op, kind in self.kinds.items() if op.name in PRODUCTS and kind is not Kind.NONE
        ]
        frozen = flow.downstream(analysis.values(Role.FROZEN))
        outs = [op.outs[0] for op in products if op.outs[0] in frozen]
        self.learned = flow.downstream([*analysis.values(Role.PARAMETER), *outs])
        core = [op for op in self.kinds if op.phase in BACKWARD]
        core += [op for op in products if op.phase is not Phase.UPDATE]
        self.core = {op for op in core if self.kinds[op] is not Kind.NONE}
        seeds = [value for op in self.core for value in (*op.ins, *op.outs) if value.active]
        self.heavy = flow.upstream(seeds, lambda edge: edge.src.active)
        inputs = [e.src for value in self.heavy for e in flow.into[value] if not e.src.active]
        self.feeding = flow.upstream(
            inputs, lambda edge: not edge.src.active and edge.op.phase is not Phase.UPDATE
        )
        self._draw_shared_masks_whole()
        sums = {op for op, kind in self.kinds.items() if kind is Kind.SUM and self._in_loop(op)}
        self.partial = partials.find(graph, sums, self._follow)

    def _in_loop(self, op: Op) -> bool:
        return op not in self.top or any(out in self.learned for out in op.outs)

    def _follow(self, op: Op, out: Value) -> bool:
        if op.bodies or op not in self.top:
            return True
        return op.phase is Phase.BACKWARD and out.size <= max(value.size for value in op.ins)

    def _draw_shared_masks_whole(self) -> None:
        """Random bits that a micro-batch would draw afresh must not also be read outside it."""
        whole = [op for op in self.top if self.kinds.get(op) in (*_REDUCING, Kind.MIXING)]
        read = [value for op in whole if not self._in_loop(op) for value in op.ins]
        read += [value for value in self.graph.outputs if value.active]
        shared = self.flow.upstream(read, lambda edge: edge.src not in self.learned)
        for op in self.top:
            if op.name == "random_bits" and op.outs[0] in shared and not draws_exactly(op):
                self.kinds[op] = Kind.MIXING

    def statistics(self) -> list[Op]:
        """The reductions over the batch whose results the work on its rows needs."""
        return [
            op
            for op, kind in self.kinds.items()
            if kind in _REDUCING and op.outs[0] in self.feeding and self._in_loop(op)
        ]

    def refuse_mixing(self) -> None:
        for op, kind in self.kinds.items():
            needed = op in self.core or any(v in self.heavy or v in self.feeding for v in op.outs)
            if kind is Kind.MIXING and needed and self._in_loop(op):
                _refuse(op, "mixes rows of the batch, or is not known to keep them apart")
        for op in self.statistics():
            _refuse(
                op,
                "reduces over the batch, and work on rows needs the result, as in BatchNorm",
                ", or pass microbatch_statistics=True to take it over each micro-batch",
            )

    def _culprit(self, op: Op) -> Op | None:
        """The operation in `op`, or itself, that keeps it from running on a micro-batch."""
        if not op.bodies:
            return op if self.kinds[op] is Kind.MIXING else None
        for outer in (inner for inner in walk([op]) if inner.bodies):
            for body in outer.bodies:
                for inner in body.ops:
                    if self.kinds.get(inner) in (Kind.MIXING, Kind.EXTREME):
                        return inner
                    if partials.misused(inner, self.partial) & set(_defined(body)):
                        return inner
                lost = [v for v, out in zip(body.outputs, outer.outs) if out not in self.partial]
                if any(value in self.partial for value in lost):
                    return outer
        return None

    def splits(self, op: Op) -> bool:
        """Whether `op` is work on the inputs that a loop can repeat on each micro-batch."""
        of_batch_alone = not any(out in self.learned or out in self.partial for out in op.outs)
        return of_batch_alone and self._culprit(op) is None

    def _groups(self) -> dict[Op, _Group]:
        groups: dict[Op, _Group] = {}
        made: dict[Value, _Group] = {}
        for op in self.graph.ops:
            heavy = any(v in self.heavy for v in op.outs) or not self.core.isdisjoint(walk([op]))
            if heavy and self._in_loop(op):
                roots = list({made[value].root() for value in op.reads if value in made})
                groups[op] = group = roots[0] if roots else _Group()
                for other in roots[1:]:
                    other.parent = group
                made.update((out, group) for out in op.outs if out.active)
        return groups

    def assign(self) -> list[list[Op]]:
        """The operations of each loop. Several updates in one step make several loops."""
        groups = self._groups()
        members: dict[_Group, list[Op]] = {}
        home: dict[Value, _Group] = {}
        after: dict[Value, frozenset[_Group]] = {}  # the loops that must have ended
        totals = self.partial | {op.outs[0] for op, k in self.kinds.items() if k in _REDUCING}
        for op in self.graph.ops:
            reads = op.reads
            homes = {home[value] for value in reads if value in home}
            ended = frozenset().union(*(after.get(value, ()) for value in reads))
            as_totals = {v for v in reads if v in totals and v not in self.partial}
            as_totals |= partials.misused(op, self.partial)
            ended |= {home[value] for value in as_totals if value in home}
            loop = groups[op].root() if op in groups else None
            if loop is None and len(homes - ended) == 1:
                on_rows = any(value.active for value in reads)
                if on_rows or op.phase is not Phase.UPDATE:
                    [loop] = homes - ended
            culprit = self._culprit(op) if loop else None
            foreign = any(v in self.partial and home.get(v) is not loop for v in reads)
            if culprit or loop in ended or (foreign and op.outs[0] in self.partial):
                if op in groups:
                    _refuse(culprit or op, "needs a result over the whole batch")
                loop = None
            if loop is None:
                self.partial.difference_update(op.outs)
                totals.difference_update(op.outs)
            else:
                members.setdefault(loop, []).append(op)
                home.update(dict.fromkeys(op.outs, loop))
                if self.kinds.get(op) is Kind.SUM:
                    self.partial.update(op.outs)
            after.update(dict.fromkeys(op.outs, ended | (homes - {loop})))
        return list(members.values())


def _defined(body: Graph) -> list[Value]:
    return [*body.inputs, *(out for op in body.ops for out in op.outs)]
