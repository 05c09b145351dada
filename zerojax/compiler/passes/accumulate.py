"""Runs the work on the batch in micro-batches, with the result of the whole batch.

The graph is cut where the batch is summed away. What depends on no weight, such as a count of
tokens, runs first on the whole batch. The rest of the work on rows runs in a scan, with smaller
shapes but the whole batch's constants, and its sums are added up. What follows them runs once.
Masked means, L2 terms and the user's own clipping then need no special case.

`loops` proves which operations can share a loop. This module chooses what to try, and edits.
"""

import contextlib
from typing import NoReturn

from zerojax.compiler.analysis import Analysis
from zerojax.compiler.graph import Op, prune, sort, walk
from zerojax.compiler.passes import hoist, statistics
from zerojax.compiler.passes.loops import Obstacle, Scope, Study
from zerojax.compiler.passes.microbatch import Loop, draws_exactly, is_shared_draw
from zerojax.compiler.passes.statistics import Statistics
from zerojax.compiler.trace import user_line
from zerojax.errors import StepError
from zerojax.options import Options


def apply(analysis: Analysis, options: Options, devices: int) -> None:
    if analysis.obstacle:
        raise StepError(
            f"microbatches={options.microbatches} cannot split this step: {analysis.obstacle}. "
            "Take the batch size from the batch's own shape, or use microbatches=1."
        )
    loops = _choose(analysis, options, devices * options.microbatches)
    if not loops:
        raise StepError(
            f"microbatches={options.microbatches} has nothing to split: none of this step's work "
            "on the rows of its batch involves a weight. Use microbatches=1."
        )
    members = {op for loop in loops for op in loop.members}
    built = {loop.members[-1]: loop.build(options, devices) for loop in loops}
    _note_whole_draws(analysis, built)
    for graph in dict.fromkeys(loop.graph for loop in loops):
        graph.ops = [x for op in graph.ops for x in (built.get(op, []) if op in members else [op])]
        if not sort(graph):
            _refuse(Obstacle(loops[0].members[0], "starts work that an ordered effect interrupts"))
    prune(analysis.graph)


def _choose(analysis: Analysis, options: Options, parts: int) -> list[Loop]:
    """Loops that are exact, or failing that, loops in which each micro-batch has its statistics."""
    with contextlib.suppress(Obstacle):
        return _loops(analysis, parts, Statistics())
    hoist.apply(analysis.graph, Study(analysis, parts).learned, parts)
    try:
        return _loops(analysis, parts, Statistics())
    except Obstacle as error:
        obstacle = error
    study = Study(analysis, parts)
    local = statistics.find(study.flow, study.kinds, study.learned, study.feeding)
    if not local.learned:
        _refuse(obstacle)
    try:
        loops = _loops(analysis, parts, local)
    except Obstacle as error:
        _refuse(error)
    if not options.microbatch_statistics:
        _refuse(obstacle, ", or pass microbatch_statistics=True to take it over each micro-batch")
    return loops


def _loops(analysis: Analysis, parts: int, local: Statistics) -> list[Loop]:
    study = Study(analysis, parts, local, Scope.EVERY_PRODUCT)
    try:
        loops = study.loops()
    except Obstacle as obstacle:
        if not study.after_update:
            raise
        loops = Study(analysis, parts, local).loops()
        analysis.notes.append(
            f"The model's work after the update is not split into micro-batches: {obstacle}."
        )
    return loops or Study(analysis, parts, local, Scope.EVERY_WEIGHT).loops()


def _note_whole_draws(analysis: Analysis, built: dict[Op, list[Op]]) -> None:
    draws = [op for ops in built.values() for op in walk(ops) if is_shared_draw(op)]
    if whole := [op for op in draws if not draws_exactly(op)]:
        analysis.notes.append(
            f"Each micro-batch draws the whole batch's random numbers at {user_line(whole[0])}, "
            "and keeps its own. With JAX's default keys it would draw only those."
        )


def _refuse(obstacle: Obstacle, way_out: str = "") -> NoReturn:
    if obstacle.op.name == "shard_map":
        way_out = ", or remove the shard_map: wrap shards the step"
    raise StepError(
        f"This step cannot be split into micro-batches without changing its result: {obstacle}. "
        f"Use microbatches=1 (remat='layers' also saves memory){way_out}."
    ) from None
