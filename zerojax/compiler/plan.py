"""Chooses where each value of a traced step lives.

Takes roles from `analysis` and a mesh; returns a `Plan` for the passes. A stage is a row of data.
A leaf too small to be worth a collective stays replicated, and the plan records why.

Only shapes are read, so a model too large to allocate can be planned.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import NamedSharding

from zerojax.compiler import homes, stores
from zerojax.compiler.analysis import Analysis, Input
from zerojax.compiler.classify import Role
from zerojax.compiler.flow import Edge, Flow, Link
from zerojax.compiler.graph import PRODUCTS, Phase, Value
from zerojax.compiler.layout import Devices, Layout, choose_dim
from zerojax.options import Options
from zerojax.padded import sharding_of

# The first stage that shards each role.
SHARDED_FROM = {Role.OPTIMIZER: 1, Role.GRADIENT: 2, Role.PARAMETER: 3, Role.FROZEN: 3}

_VIEWS = frozenset({"reshape", "slice", "dynamic_slice", "split", "unstack"})


@dataclasses.dataclass
class Plan:
    """Where the inputs live, and along which dimension other values are sharded.

    Attributes:
      layouts: For each input.
      dims: For each large input, the dimension along which it or its update is sharded.
      reasons: For each large input that stays whole, why.
    """

    devices: Devices
    options: Options
    layouts: dict[Value, Layout]
    dims: dict[Value, int]
    reasons: dict[Value, str]

    def is_large(self, value: Value) -> bool:
        return not value.active and value.size >= max(self.options.min_shard_size, 2)

    def spread(self, flow: Flow) -> "Dims":
        """Extends `dims` to the values that are made from the inputs, or made for them."""
        dims = Dims(self.dims, self.devices.shards)
        queue = list(dims)
        for value in queue:
            for edge in (*flow.out_of[value], *flow.into[value]):
                forward = edge.src is value
                other = edge.dst if forward else edge.src
                if other not in dims and not other.active:
                    kept = _kept_dims(edge, self.devices.shards)
                    kept = kept if forward else {new: old for old, new in kept.items()}
                    if dims[value] in kept:
                        dims[other] = kept[dims[value]]
                        queue.append(other)
        return dims


class Dims(dict[Value, Any]):
    """The dimension along which to shard each value. Any choice gives the same numbers."""

    def __init__(self, known: Mapping[Value, int], shards: int) -> None:
        super().__init__(known)
        self._shards = shards

    def __missing__(self, value: Value) -> int | None:
        return choose_dim(value.shape, self._shards)


def make(analysis: Analysis, devices: Devices, options: Options, leaves: Sequence[Any]) -> Plan:
    """Plans a call. `leaves` are only asked how they are sharded already."""
    plan = Plan(devices, options, {}, {}, {})
    scanned, cut = _awkward_dims(analysis, plan)
    specs = {item: _arrival(item, leaves, devices) for item in analysis.inputs}
    for item, spec in specs.items():
        if spec is not None:  # dimensions that the user's own model axes have taken
            scanned[item.value.shape] |= {d for d, e in enumerate(_model(spec, devices)) if e}
    offloaded = stores.choose(analysis, options, plan.is_large, leaves)
    for value in offloaded:
        if value.nbytes > homes.DISK_PIECE_BYTES * devices.shards:  # it is streamed by rows
            cut[value.shape].add(0)
    for item in analysis.inputs:
        value, spec = item.value, specs[item]
        if item.role is Role.BATCH:
            sharding = NamedSharding(devices.mesh, devices.rows(item.axis))
            plan.layouts[value] = Layout(value.shape, value.shape, sharding)
            continue
        dim = None
        if plan.is_large(value):
            # Leaves of one shape share a layout, so a weight's moments line up with it.
            dim = _choose(value.shape, devices.shards, scanned[value.shape], cut[value.shape])
        if spec is not None and not analysis.trains:
            # An evaluation reads the state wherever training keeps it.
            on_data = [d for d, entry in enumerate(spec) if _names(entry) == devices.shard_axes]
            dim, whole = next(iter(on_data), None), None
        else:
            whole = _why_whole(item, dim, options)
        if dim is not None and (whole is None or options.stage):
            plan.dims[value] = dim
        if whole and plan.is_large(value) and devices.shards > 1:
            plan.reasons[value] = whole
        model = _model(spec or (), devices)
        layout = Layout.of(value.shape, None if whole else dim, devices, model)
        plan.layouts[value] = layout.kept_in(offloaded[value]) if value in offloaded else layout
    return plan


def _why_whole(item: Input, dim: int | None, options: Options) -> str | None:
    role = item.role
    if role is Role.PARAMETER and options.precision:
        role = Role.OPTIMIZER  # it is the fp32 master: the model runs on a half-precision copy
    if role not in SHARDED_FROM:
        return "it is neither a weight nor optimizer state"
    if options.stage < SHARDED_FROM[role]:
        return f"its role ({item.role}) is sharded from stage {SHARDED_FROM[role]}"
    return "no dimension is free to be sharded" if dim is None else None


def _choose(shape: tuple[int, ...], shards: int, never: set[int], awkward: set[int]) -> int | None:
    dim = choose_dim(shape, shards, never | awkward)
    if dim is not None and shape[dim] % shards == 0:
        return dim
    other = choose_dim(shape, shards, never)
    return other if dim is None or (other is not None and shape[other] % shards == 0) else dim


def _arrival(item: Input, leaves: Sequence[Any], devices: Devices) -> tuple[Any, ...] | None:
    """The partition spec of a leaf that is on the step's mesh already."""
    sharding = None if item.leaf is None else sharding_of(leaves[item.leaf])
    if item.role is Role.BATCH or not isinstance(sharding, NamedSharding):
        return None
    return tuple(sharding.spec) if sharding.mesh.shape == devices.mesh.shape else None


def _names(entry: Any) -> tuple[str, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def _model(spec: Sequence[Any], devices: Devices) -> list[Any]:
    return [tuple(n for n in _names(entry) if n in devices.model_axes) or None for entry in spec]


def _awkward_dims(analysis: Analysis, plan: Plan) -> tuple[dict[Any, set[int]], ...]:
    """By shape: the dimensions of weights that are scanned over, and those cut or regrouped.

    Slicing a stack that is sharded along its layers would gather the whole stack.
    """
    scanned, cut = defaultdict(set), defaultdict(set)
    if plan.devices.shards == 1:
        return scanned, cut
    flow = Flow(analysis.graph)
    for weight in filter(plan.is_large, analysis.values(Role.PARAMETER, Role.FROZEN)):
        origin = {weight: {dim: dim for dim in range(len(weight.shape))}}
        queue = [weight]
        for value in queue:
            for edge in flow.out_of[value]:
                if edge.dst.active or edge.op.phase is Phase.UPDATE or edge.dst in origin:
                    continue
                kept = _kept_dims(edge, plan.devices.shards)
                lost = {old for dim, old in origin[value].items() if dim not in kept}
                if edge.link is Link.SLICED or edge.op.name in ("dynamic_slice", "unstack"):
                    scanned[weight.shape] |= lost
                elif edge.op.name in _VIEWS:
                    cut[weight.shape] |= lost
                if kept:
                    origin[edge.dst] = {kept[d]: o for d, o in origin[value].items() if d in kept}
                    queue.append(edge.dst)
    return scanned, cut


def _kept_dims(edge: Edge, shards: int) -> dict[int, int]:
    """The dimensions of an edge's source whose sharding its destination can keep, and where."""
    src, dst, op = edge.src.shape, edge.dst.shape, edge.op
    if op.name == "reshape":
        starts = {math.prod(dst[:dim]): dim for dim, size in enumerate(dst) if size > 1}
        pairs = [(dim, starts.get(math.prod(src[:dim]))) for dim in range(len(src))]
        return {
            old: new
            for old, new in pairs
            if new is not None
            if src[old] == dst[new] or src[old] % shards == dst[new] % shards == 0
        }
    if op.name == "transpose":
        pairs = [(old, new) for new, old in enumerate(op.params["permutation"])]
    elif op.name == "broadcast_in_dim":
        pairs = list(enumerate(op.params["broadcast_dimensions"]))
    elif op.name in ("squeeze", "reduce_sum"):
        gone = op.params["dimensions" if op.name == "squeeze" else "axes"]
        pairs = [(old, new) for new, old in enumerate(d for d in range(len(src)) if d not in gone)]
    elif op.name in PRODUCTS or (len(src) != len(dst) and not (edge.link or "stack" in op.name)):
        return {}
    else:
        shift = len(dst) - len(src)
        pairs = [(dim, dim + shift) for dim in range(len(src)) if dim + shift >= 0]
    return {old: new for old, new in pairs if src[old] == dst[new]}
