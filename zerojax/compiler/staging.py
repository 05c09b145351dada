"""Traces the user's step for one call, deciding which Python numbers have to be static."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import tree_util

from zerojax.compiler import pmean
from zerojax.compiler.call import ARRAYS, NUMBERS, Call, Slot, Spec, Static, paths_of, spec_of
from zerojax.compiler.devices import with_auto_axes
from zerojax.compiler.graph import Graph, prune
from zerojax.compiler.trace import trace
from zerojax.errors import StepError, ZeroJaxError


@dataclasses.dataclass
class Staged:
    """A step as a graph, and how the graph's inputs and outputs sit in the call and its result.

    Attributes:
      specs: The type of each leaf that is an input, by its index in the call, in input order.
      tree: The structure of `(result, values of the NNX objects' variables)`.
      leaves: The static leaves of that tree, with None for each output of the graph.
      captured: Arrays from the step's closure, for the inputs that follow those of `specs`.
    """

    graph: Graph
    specs: dict[int, Spec]
    tree: Any
    leaves: list[Any]
    captured: list[Any] = dataclasses.field(default_factory=list)

    def output_paths(self) -> list[tuple[Any, ...]]:
        return [path for path, leaf in zip(paths_of(self.tree), self.leaves) if leaf is None]


@dataclasses.dataclass
class Stager:
    """Traces one call of `fn`, at its own shapes or at others.

    Attributes:
      mesh: What the names in the step's own sharding constraints refer to.
      under_mesh: Whether to trace under it. Flax behaves differently under any mesh, so this is
        only turned on for a step that asks for one.
    """

    fn: Callable[..., Any]
    call: Call
    axis_name: str | None = None
    mesh: Any = None
    under_mesh: bool = False

    def first(self) -> Staged:
        """Traces with as many Python numbers as possible left free to change between calls."""
        leaves = self.call.leaves
        specs = {i: spec for i, leaf in enumerate(leaves) if (spec := spec_of(leaf))}
        groups: dict[Any, dict[int, Spec]] = {}
        for i, argument in enumerate(self.call.arguments()):
            if type(leaves[i]) in NUMBERS:
                groups.setdefault((argument, type(leaves[i])), {})[i] = specs[i]
        try:
            return self.at(specs, check=True)
        except Exception as error:
            self._explain(error)
            if self.mesh and not self.under_mesh and "mesh" in str(error):
                self.under_mesh = True
                return self.first()
            if not groups:
                raise
        # Some number sets a shape or picks a branch. What fails with all of them static is the
        # user's own error.
        specs = {i: spec for i, spec in specs.items() if type(leaves[i]) not in NUMBERS}
        staged = self.at(specs, check=True)
        for group in list(groups.values()) if len(groups) > 1 else ():
            with contextlib.suppress(Exception):
                staged = self.at(dict(sorted((staged.specs | group).items())))
        return staged

    def at(self, specs: dict[int, Spec], check: bool = False) -> Staged:
        """Traces with the leaves in `specs` as inputs of those types, and the others static."""
        staged = Staged(Graph([], [], []), specs, None, [])

        def flat(*arrays: Any) -> list[Any]:
            staged.leaves, staged.tree = self.run(dict(zip(specs, arrays)))
            outputs = [leaf for leaf in staged.leaves if _is_array(leaf)]
            staged.leaves = [None if _is_array(leaf) else leaf for leaf in staged.leaves]
            return outputs

        def traced(axis_size: int = 0) -> Graph:
            axis_env = [(self.axis_name, axis_size)] if self.axis_name else None
            # A new function each time: JAX would answer a repeat from its cache.
            return trace(lambda *xs: flat(*xs), [s.abstract() for s in specs.values()], axis_env)

        mesh = self.mesh if self.under_mesh else jax.sharding.get_abstract_mesh()
        with jax.sharding.use_abstract_mesh(with_auto_axes(mesh)):
            staged.graph = (
                pmean.without(traced, self.axis_name, check) if self.axis_name else traced()
            )
        prune(staged.graph)
        return staged

    def run(self, arrays: dict[int, Any]) -> tuple[list[Any], Any]:
        """Calls the step with `arrays` in place of those leaves. Returns its flattened result."""
        call = self.call
        leaves = [arrays.get(i, leaf) for i, leaf in enumerate(call.leaves)]
        leaves = [leaf.value if isinstance(leaf, Static) else leaf for leaf in leaves]
        roots: Sequence[Any] = ()
        if call.objects:
            roots = call.objects.rebuild(call.tree.unflatten(leaves)[2])
            leaves = [roots[leaf.index] if isinstance(leaf, Slot) else leaf for leaf in leaves]
        args, kwargs, _ = call.tree.unflatten(leaves)
        slots = {id(root): Slot(i) for i, root in enumerate(roots)}
        loose = _loose_variables((args, kwargs), lambda x: id(x) in slots)
        before = jax.tree.leaves(loose)
        returned = (self.fn(*args, **kwargs), call.objects and call.objects.values_of(roots))
        leaves, tree = tree_util.tree_flatten(returned, is_leaf=lambda x: id(x) in slots)
        kept = {id(x) for x in (*leaves, *before)}
        if any(id(x) not in kept for x in jax.tree.leaves(loose)):
            raise StepError(
                "The step changes an NNX variable that is passed inside a plain container, and "
                "does not return it. Return it, or pass the module that holds it."
            )
        return [slots.get(id(leaf), leaf) for leaf in leaves], tree

    def _explain(self, error: Exception) -> None:
        """Raises if making numbers static cannot help."""
        if isinstance(error, ZeroJaxError):
            raise error
        if isinstance(error, NameError) and "unbound axis name" in str(error):
            raise StepError(
                f"The step uses a named axis ({str(error).splitlines()[0]}). Pass that name to "
                "wrap as axis_name=, and call the step without pmap's leading device axis."
            ) from error


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, ARRAYS) and spec_of(leaf) is not None


def _loose_variables(arguments: Any, is_root: Callable[[Any], bool]) -> list[Any]:
    """The NNX variables that a tree holds outside its NNX objects."""
    if "flax.nnx" not in sys.modules:
        return []
    from zerojax.compiler.nnx import is_variable

    found = jax.tree.leaves(arguments, is_leaf=lambda x: is_root(x) or is_variable(x))
    return [x for x in found if is_variable(x) and not is_root(x)]
