"""Makes whole again the weights that every device needs, once each has updated its own shard."""

import functools

from zerojax.compiler import collectives
from zerojax.compiler.analysis import Analysis
from zerojax.compiler.classify import Role
from zerojax.compiler.graph import Op, Phase
from zerojax.compiler.passes.gather import GATHER
from zerojax.compiler.plan import Plan


def apply(analysis: Analysis, plan: Plan) -> None:
    graph = analysis.graph
    for item in analysis.inputs:
        old, layout = item.value, plan.layouts[item.value]
        whole = item.role is Role.PARAMETER and layout.dim is None and not layout.store
        if whole and item.replaced and item.output is not None and old in plan.dims:
            fn = functools.partial(
                collectives.gather, devices=plan.devices, dim=plan.dims[old], model=old.model
            )
            shard = graph.outputs[item.output]
            graph.outputs[item.output] = new = shard.like()
            graph.ops.append(Op(GATHER, [shard, old], [new], fn, phase=Phase.UPDATE))
