"""The collectives of a program: read from XLA's text, or without a compiler from its trace."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from zerojax.compiler import _compat, hlo
from zerojax.compiler.devices import Devices
from zerojax.compiler.graph import Graph
from zerojax.compiler.program import Program
from zerojax.planning.parts import Parts

_KINDS = {
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "psum": "all-reduce",
    "pmax": "all-reduce",
    "pmin": "all-reduce",
    "all_to_all": "all-to-all",
}


def compiled(program: Program, nodes: Sequence[int]) -> list[hlo.Collective]:
    """`nodes` has the node of each device, in the mesh's order."""
    return hlo.collectives(program.compiled.as_text() or "", program.devices.mesh.size, nodes)


def computed(program: Program, nodes: Sequence[int]) -> list[hlo.Collective]:
    """Ours, and the all-reduces of tensor parallelism. XLA adds some for small leaves."""
    devices, parts = program.devices, Parts(program)
    # Our collectives leave the model axes to XLA, so their shapes are not split over those.
    weights = [item.value for item in program.fed if program.plan.is_large(item.value)]
    whole = sum(value.size for value in weights)
    share = sum(v.size / parts.over_model(v) for v in weights) / whole if whole else 1

    @functools.cache
    def groups(axes: tuple[str, ...]) -> list[list[int]]:
        places = [devices.mesh.axis_names.index(name) for name in axes]
        ranks = np.arange(devices.mesh.size).reshape(devices.mesh.axis_sizes)
        last = np.moveaxis(ranks, places, range(-len(axes), 0))
        return last.reshape(-1, devices.size(axes)).tolist()

    totals: dict[tuple[str, str, tuple[str, ...]], list[float]] = {}
    found = [
        (kind, dtype, axes, size * share, times)
        for kind, dtype, axes, size, times in _in_trace(program.traced.jaxpr, devices, 1)
    ]
    for kind, dtype, axes, size, times in (
        *found,
        *_sums(program.analysis.graph, parts, devices, 1),
    ):
        total = totals.setdefault((kind, dtype, axes), [0, 0])
        total[:] = total[0] + size * times, total[1] + times
    return [
        hlo.costed(kind, (dtype,), round(size / times), groups(axes), np.asarray(nodes), int(times))
        for (kind, dtype, axes), (size, times) in totals.items()
        if times
    ]


_Found = tuple[str, str, tuple[str, ...], float, int]  # kind, dtype, axes, whole bytes, times


def _in_trace(jaxpr: Any, devices: Devices, times: int) -> Iterator[_Found]:
    for eqn in _compat.open_jaxpr(jaxpr)[0].eqns:
        if kind := _KINDS.get(eqn.primitive.name):
            names = eqn.params.get("axis_name") or eqn.params.get("axes", ())
            names = names if isinstance(names, tuple) else (names,)
            axes = tuple(name for name in names if name in devices.mesh.axis_names)
            for var in eqn.outvars if kind == "all-gather" else eqn.invars:
                size = math.prod(var.aval.shape) * var.aval.dtype.itemsize
                if devices.size(axes) > 1:
                    yield kind, str(var.aval.dtype), axes, size, times
        elif eqn.primitive.name != "pallas_call":
            repeats = times * eqn.params["length"] if eqn.primitive.name == "scan" else times
            for inner in core.jaxprs_in_params(eqn.params):
                yield from _in_trace(inner, devices, repeats)


def _sums(graph: Graph, parts: Parts, devices: Devices, times: int) -> Iterator[_Found]:
    for op in graph.ops:
        if op in parts.summed:
            out = op.outs[0]
            yield "all-reduce", str(out.dtype), devices.model_axes, parts.bytes(out), times
        for body in op.bodies:
            yield from _sums(body, parts, devices, times * op.params.get("length", 1))
