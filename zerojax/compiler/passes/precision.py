"""Mixed precision: the model's products run in half precision, and all else stays in fp32.

A weight is cast once, at its source, so that it is the half-precision copy that gets gathered. For
fp16, each backward product scales its cotangent before the cast and unscales its result, so the
user's code only ever sees true gradients.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from zerojax.compiler import rows
from zerojax.compiler.analysis import Analysis
from zerojax.compiler.classify import Role
from zerojax.compiler.flow import Flow, Link
from zerojax.compiler.graph import (
    BARRIER,
    CAST,
    PRODUCTS,
    Edits,
    Graph,
    Op,
    Phase,
    Value,
    barrier,
    cast,
    prune,
    redefine,
    sort,
)

_F32, _F16 = np.dtype(np.float32), np.dtype(np.float16)
_VIEWS = frozenset({"transpose", "reshape", "squeeze", "slice", "dynamic_slice", "rev", "copy"})
_ATTENTION_COTANGENT = 12  # its position among the operands of cuDNN's backward pass


def apply(analysis: Analysis, dtype: np.dtype, scale: Value | None) -> None:
    """`scale` is the loss scale; None for bf16, and for a step that scales its loss by itself."""
    graph = analysis.graph
    if scale:
        _widen_cotangents(graph)
    flow = Flow(graph)
    weights = analysis.values(Role.PARAMETER, Role.FROZEN)
    caster = _Caster(flow, dtype, scale, flow.downstream(weights, lambda e: not e.dst.active))
    of_weights = flow.downstream(weights)
    for op in flow.ops:
        if op.bodies or op.phase is Phase.UPDATE:
            continue
        on_batch = any(value.active for value in (*op.ins, *op.outs))
        if op.name in PRODUCTS and on_batch:
            if op.phase is Phase.BACKWARD or any(value in of_weights for value in op.ins):
                caster.product(op)
        elif op.name == CAST and op.outs[0].dtype == dtype and op.ins[0] in caster.weights:
            caster.own_cast(op)
        elif on_batch and op.name != BARRIER:
            caster.lookup(op)
    caster.edits.apply(graph)
    prune(graph)
    if dtype == jnp.bfloat16:
        _sum_the_halves(graph, dtype)
    if any(weight.model for weight in weights):
        _add_the_halves(graph, dtype)
    _narrow_stacks(graph, dtype)
    prune(graph)


@dataclasses.dataclass
class _Caster:
    flow: Flow
    dtype: np.dtype
    scale: Value | None = None
    weights: Collection[Value] = ()
    edits: Edits = dataclasses.field(default_factory=Edits)
    _halves: dict[Value, Value] = dataclasses.field(default_factory=dict)
    _scaled: dict[Value, Value] = dataclasses.field(default_factory=dict)
    _depths: dict[Value, int] | None = None

    def product(self, op: Op) -> None:
        out, dtypes = op.outs[0], {value.dtype for value in op.ins}
        # An outer product, such as of positions and frequencies, is no faster in half precision.
        outer = op.name == "dot_general" and not op.params["dimension_numbers"][0][0]
        if _F32 not in dtypes or not dtypes <= {_F32, self.dtype} or outer:
            return
        scaled = self._cotangent(op) if self.scale and op.phase is Phase.BACKWARD else None
        op.ins = [
            self._scale(value, op) if i == scaled else self.half(value, op)
            for i, value in enumerate(op.ins)
        ]
        op.params.update(precision=None, preferred_element_type=self.dtype)
        result = redefine(op, out, self.dtype)
        if scaled is None:
            self._halves[out] = result
            self.edits.after(op, cast(op, result, out))
        else:
            self.edits.after(op, _unscale(op, result, self.scale, out))

    def lookup(self, op: Op) -> None:
        """Other uses of a matrix of weights: embeddings, mostly."""
        if op.name == rows.ATTENTION[1] and self.scale:
            return self._attention_backward(op)
        for i, value in enumerate(op.ins):
            if value in self.weights and value.dtype == _F32 and _is_table(value):
                half = self.half(value, op)
                if op.name == "gather":  # look up first: widening the table would copy it
                    op.ins[i], out = half, op.outs[0]
                    self.edits.after(op, cast(op, redefine(op, out, self.dtype), out))
                else:
                    op.ins[i] = value.like()
                    self.edits.before(op, cast(op, half, op.ins[i]))

    def own_cast(self, op: Op) -> None:
        """Moves the model's own cast of a weight to the weight's source."""
        if op.ins[0].dtype == _F32 and _is_table(op.ins[0]):
            op.ins = [self.half(op.ins[0], op)]
            op.name, op.fn, op.params = "copy", lambda x: x, {}

    def _attention_backward(self, op: Op) -> None:
        narrow = self.flow.producer(op.ins[_ATTENTION_COTANGENT])
        if narrow and narrow.name == CAST and narrow.outs[0].dtype == _F16:
            op.ins[_ATTENTION_COTANGENT] = self._scale(narrow.ins[0], op)
            for wide in [c for out in op.outs for c in self.flow.consumers(out)]:
                wide.name, wide.fn, wide.params = "div", _divide, {}
                wide.ins = [wide.ins[0], *filter(None, [self.scale])]

    def half(self, value: Value, user: Op) -> Value:
        """`value` in half precision, cast as close to where it comes from as is safe."""
        if value.dtype == self.dtype:
            return value
        if value not in self._halves:
            self._halves[value] = self._make_half(value, user)
        return self._halves[value]

    def _make_half(self, value: Value, user: Op) -> Value:
        half = value.like(dtype=self.dtype)
        place = self.flow.definer.get(value)
        if place is None:
            half.const = np.asarray(value.const).astype(self.dtype)
            return half
        edges = self.flow.into[value]
        op = edges[0].op if edges else user
        source, link = (edges[0].src, edges[0].link) if edges else (value, None)
        if link is Link.SLICED and isinstance(place, Graph):
            op.ins.append(self.half(source, user))
            place.inputs.append(half)
        elif link is Link.STACKED:
            op.bodies[0].outputs.append(self.half(source, user))
            op.outs.append(half)
        elif op.name == BARRIER and not value.active:
            op.ins.append(self.half(source, user))
            op.outs.append(half)
        elif op is place and op.name == CAST and source.dtype == self.dtype:
            return source
        elif op is place and op.name in _VIEWS and not value.active:
            ins = [self.half(op.ins[0], user), *op.ins[1:]]
            self.edits.after(op, dataclasses.replace(op, ins=ins, outs=[half]))
        else:
            beside = place if isinstance(place, Op) and not place.bodies else user
            self.edits.after(place, cast(beside, value, half))
        return half

    def _scale(self, value: Value, user: Op) -> Value:
        assert self.scale
        half, place = value.like(dtype=self.dtype), self.flow.definer.get(value)
        if value not in self._scaled:
            op = user.beside("mul", lambda x, s: (x * s).astype(_F16), [value, self.scale], [half])
            if place is None:
                self.edits.before(user, op)
                return half
            self.edits.after(place, op)
        return self._scaled.setdefault(value, half)

    def _cotangent(self, op: Op) -> int:
        """Which operand is the cotangent: the one at the end of the longer backward chain."""
        if self._depths is None:
            self._depths = depths = {}
            for earlier in self.flow.ops:
                if earlier.phase is Phase.BACKWARD:
                    depth = 1 + max((depths.get(value, 0) for value in earlier.reads), default=0)
                    carries = earlier.params.get("carries", 0)
                    inner = [v for body in earlier.bodies for v in body.inputs[:carries]]
                    depths.update(dict.fromkeys(inner, depth))
                    for i, out in enumerate(earlier.outs):
                        held = earlier.name == BARRIER
                        depths[out] = depths.get(earlier.ins[i], 0) if held else depth
        known = self._depths
        return max(range(2), key=lambda i: known.get(op.ins[i], 0))


def _is_table(value: Value) -> bool:
    """Vectors, such as biases and the gains of a norm, are too small to be worth rounding."""
    return sum(size > 1 for size in value.shape) > 1


def _divide(x: Any, scale: Any) -> Any:
    return x.astype(_F32) / scale


def _unscale(op: Op, scaled: Value, scale: Value | None, out: Value) -> Op:
    assert scale
    return op.beside("div", lambda x, s: _divide(x, s).astype(out.dtype), [scaled, scale], [out])


def _sum_the_halves(graph: Graph, dtype: np.dtype) -> None:
    """Takes a bias's gradient from the half-precision cotangent that its layer's products read.

    XLA would write out the fp32 one for the sake of that sum alone.
    """
    flow, edits = Flow(graph), Edits()
    for op in flow.ops:
        if op.name != "reduce_sum" or op.phase is not Phase.BACKWARD or op.outs[0].active:
            continue
        wide = op.ins[0]
        others = [other for other in flow.consumers(wide) if other is not op]
        if not (wide.active and wide.dtype == _F32 and len(others) == 1):
            continue
        narrow = others[0]
        if narrow.name == CAST and narrow.outs[0].dtype == dtype:
            half = narrow.outs[0]
            hold = barrier(narrow, [redefine(narrow, half)])  # or XLA would undo the two casts
            hold.outs, op.ins = [half], [wide.like()]
            edits.after(narrow, hold, cast(op, half, op.ins[0]))
    edits.apply(graph)
    for body in graph.graphs():
        sort(body)


def _add_the_halves(graph: Graph, dtype: np.dtype) -> None:
    """Adds the cotangents from two branches, such as a gated MLP's, before widening them.

    Under tensor parallelism XLA all-reduces such a sum once, in the dtype in which it is made.
    """
    flow, edits = Flow(graph), Edits()
    for op in flow.ops:
        if op.name == "add_any" and op.outs[0].active and op.outs[0].dtype == _F32:
            casts = [x for value in op.ins if (x := flow.producer(value)) and x.name == CAST]
            if [x.ins[0].dtype for x in casts] == [dtype, dtype]:
                op.ins, out = [x.ins[0] for x in casts], op.outs[0]
                edits.after(op, cast(op, redefine(op, out, dtype), out))
    edits.apply(graph)


def _narrow_stacks(graph: Graph, dtype: np.dtype) -> None:
    """Lets a scan stack the half-precision result of a product, such as a gradient, as it is."""
    flow = Flow(graph)
    caster = _Caster(flow, dtype)
    read_by_scans = {value for op in flow.ops if op.name == "scan" for value in op.ins}

    def is_exact(value: Value) -> bool:
        op = flow.producer(value)
        if op and op.name in _VIEWS:
            return is_exact(op.ins[0])
        return op is not None and op.name == CAST and op.ins[0].dtype == dtype

    for op in flow.ops:
        stacks = op.outs[op.params["carries"] :] if op.name == "scan" else []
        for stack in [stack for stack in stacks if stack.dtype == _F32]:
            if stack in read_by_scans or not is_exact(flow.into[stack][0].src):
                continue
            half = caster.half(stack, op)
            redefine(op, stack)
            caster.edits.after(op, cast(op, half, stack))
    caster.edits.apply(graph)


def _widen_cotangents(graph: Graph) -> None:
    """Keeps in fp32 the cotangents of a model that casts to fp16 by itself.

    They are not scaled between products, so they would underflow. The values keep their identity
    and change dtype; what cannot be retyped gets casts around it.
    """
    flow = Flow(graph)
    backward = [op for op in flow.ops if op.phase is Phase.BACKWARD and _is_retypable(op)]
    wide = {out for op in backward for out in op.outs if out.dtype == _F16}
    wide = set(flow.downstream(wide, lambda edge: edge.link is not None))
    if not wide:
        return
    edits, retyped = Edits(), set(backward)
    for value in wide:
        value.dtype = _F32

    def read(value: Value, dtype: np.dtype, beside: Op, ops: list[Op]) -> Value:
        ops.append(cast(beside, value, value.like(dtype=dtype)))
        return ops[-1].outs[0]

    for op in flow.ops:
        before: list[Op] = []
        if op.bodies or op.name == BARRIER:
            # Whatever else flows into a widened carry or branch result has to match it.
            for i, value in enumerate(op.ins if op.name in ("scan", "while") else ()):
                if op.bodies[-1].inputs[i] in wide and value.dtype == _F16:
                    op.ins[i] = read(value, _F32, op, before)
            for body in op.bodies[-1:] if op.name == "while" else op.bodies:
                for i, value in enumerate(body.outputs):
                    carried = i < op.params.get("carries", 0) and body.inputs[i] in wide
                    if value.dtype == _F16 and (carried or op.outs[i] in wide):
                        body.outputs[i], op.outs[i].dtype = read(value, _F32, op, body.ops), _F32
        elif op.name == CAST:
            op.fn, op.params = cast(op, op.ins[0], op.outs[0]).fn, {}
        elif op in retyped and op.name in PRODUCTS:
            pass  # these are cast, and scaled, like those of an fp32 model
        elif op in retyped:
            op.ins = [read(v, _F32, op, before) if v.dtype == _F16 else v for v in op.ins]
            if op.name == "scatter-add":
                op.fn = _scatter_add
        else:
            op.ins = [read(v, _F16, op, before) if v in wide else v for v in op.ins]
        edits.before(op, *before)
    graph.outputs = [
        read(v, _F16, graph.ops[-1], graph.ops) if v in wide else v for v in graph.outputs
    ]
    edits.apply(graph)


def _is_retypable(op: Op) -> bool:
    moves = {
        "broadcast_in_dim",
        "concatenate",
        "dynamic_update_slice",
        "pad",
        "reduce_sum",
        "split",
    }
    known = op.name in moves or op.name in _VIEWS or op.name in PRODUCTS or op.name == "scatter-add"
    return known or (op.name in rows.ELEMENTWISE and op.name != "bitcast_convert_type")


def _scatter_add(*operands: Any, update_jaxpr: Any, update_consts: Any, **params: Any) -> Any:
    return lax.scatter_add(*operands, **params)
