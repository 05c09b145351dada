"""`init`: creates state that is sharded from the start."""

import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from zerojax import distributed
from zerojax.compiler.call import NUMBERS, Flattener, spec_of
from zerojax.compiler.evaluate import evaluate
from zerojax.compiler.layout import Devices, Layout, pad, trim
from zerojax.compiler.staging import Stager
from zerojax.state import as_leaf, place, stored


def init(make_state: Callable[..., Any], *args: Any, mesh: Mesh | None = None) -> Any:
    """`make_state(*args)`, with each large array born sharded: no device ever holds it whole.

    The result may be any pytree or NNX objects, and suits a step of any stage. Arguments that are
    not arrays are static. With several processes, process 0's arrays are used.
    """
    return Birth(make_state, args, Devices.of(mesh)).run()


class Birth:
    """The compiled form of one call of `init`."""

    def __init__(
        self, make_state: Callable[..., Any], args: tuple[Any, ...], devices: Devices
    ) -> None:
        self._devices, self._merge = devices, None

        def make(*args: Any) -> Any:
            state = make_state(*args)
            if "flax.nnx" in sys.modules:
                from zerojax.compiler import nnx

                state, self._merge = nnx.detach(state)
            return state

        self._call = call = Flattener(make)(args, {})
        arrays = {i: spec_of(x) for i, x in enumerate(call.leaves) if type(x) not in NUMBERS}
        specs = {i: spec for i, spec in arrays.items() if spec}
        self._staged = Stager(make, call).at(specs)
        self._layouts = [Layout.default(v.shape, devices) for v in self._staged.graph.outputs]

    def jitted(self) -> Any:
        def zerojax_init(*arrays: Any) -> list[Any]:
            graph = self._staged.graph
            outputs = evaluate(graph, [trim(x, v.shape) for x, v in zip(arrays, graph.inputs)])
            return [pad(x, layout.stored_shape) for x, layout in zip(outputs, self._layouts)]

        return jax.jit(zerojax_init, out_shardings=[x.sharding for x in self._layouts])

    def run(self) -> Any:
        staged, call = self._staged, self._call
        if self._devices.processes > 1:  # a seed may be a constant of the program
            known = [
                v
                for v in staged.graph.constants()
                if getattr(v.const, "is_fully_addressable", True)
            ]
            for value, const in zip(
                known, distributed.from_first_process([v.const for v in known])
            ):
                value.const = const
        arrays = [self._argument(call.leaves[i]) for i in staged.specs]
        outputs = map(as_leaf, self.jitted()(*arrays), self._layouts)
        leaves = [next(outputs) if leaf is None else leaf for leaf in staged.leaves]
        state, variables = staged.tree.unflatten(leaves)
        if call.objects:  # an `nnx.Rngs` has moved on
            call.objects.write(call.roots, variables)
        return self._merge(state) if self._merge else state

    def _argument(self, leaf: Any) -> Any:
        """Pretrained weights, say, go straight to shards too."""
        layout = Layout.default(leaf.shape, self._devices)
        data = stored(leaf)
        on_mesh = (
            isinstance(data, jax.Array) and data.sharding.device_set == layout.sharding.device_set
        )
        placed = leaf if on_mesh else place(leaf, layout)
        return stored(placed)
