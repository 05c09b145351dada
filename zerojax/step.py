"""`wrap`, and the step that it returns."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from zerojax import distributed
from zerojax.binding import Binding, Copies
from zerojax.compiler import _compat
from zerojax.compiler.analysis import Input, analyse
from zerojax.compiler.call import Call, Flattener, require_hashable, spec_of
from zerojax.compiler.layout import Devices, Layout
from zerojax.compiler.program import Program
from zerojax.compiler.staging import Stager
from zerojax.errors import ConfigError, StepError
from zerojax.ledger import Ledger, Stats
from zerojax.options import Options
from zerojax.report import Report
from zerojax.signatures import Signature
from zerojax.state import from_host
from zerojax.verify import Verification, verify

if TYPE_CHECKING:
    from zerojax.config import Config

_MAX_BINDINGS = 64  # one for each batch shape of a bucketed data set
_STEPS: "weakref.WeakSet[Step]" = weakref.WeakSet()


@overload
def wrap(train_step: Callable[..., Any], **options: Any) -> "Step": ...
@overload
def wrap(**options: Any) -> Callable[[Callable[..., Any]], "Step"]: ...
def wrap(
    train_step: Callable[..., Any] | None = None,
    *,
    mesh: Mesh | AbstractMesh | None = None,
    config: "Config | None" = None,
    **options: Any,
) -> Any:
    """Shards a train step with ZeRO. It keeps its arguments, its results and its numbers.

    Args:
      train_step: The step, as written for one device. Without it, the result is a decorator.
      mesh: By default every device, on one data axis.
      config: From `load_config`. Keywords given here win over it.
      **options: `stage`, `microbatches`, `precision`, `clip_norm`, `remat` and the other fields of
        `zerojax.options.Options`, which `docs/api.md` describes.
    """
    if config is not None and not hasattr(config, "wrap_keywords"):
        raise ConfigError(f"config={config!r} is not a Config. Use zerojax.load_config(path).")
    settings = Options.from_keywords(config.wrap_keywords(**options) if config else options)
    if train_step is None:
        return functools.partial(wrap, mesh=mesh, config=config, **options)
    if isinstance(train_step, Step):
        raise ConfigError("This step is wrapped already. Wrap its `__wrapped__` instead.")
    if _compat.is_pmapped(train_step):
        raise ConfigError(
            "This step is under jax.pmap. Wrap the function inside it (its `__wrapped__`) with "
            "axis_name= set to pmap's, and call it without the leading device axis."
        )
    if not callable(train_step):
        raise ConfigError(f"wrap() takes the train step first, not {train_step!r}.")
    return Step(train_step, settings, mesh, config, set(options))


class Step:
    """A wrapped step. Call it as the original.

    Attributes:
      watchers: Called before each step. A checkpointer raises a failed background save from here.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        options: Options,
        mesh: Mesh | AbstractMesh | None,
        config: "Config | None",
        explicit: set[str],
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.options = options
        self.watchers: list[Callable[[], None]] = []
        self._fn, self._config, self._explicit, self._given_mesh = fn, config, explicit, mesh
        if mesh is not None:
            self._devices  # noqa: B018  (a bad mesh is reported here, not at the first call)
        self._flatten = Flattener(fn, options.static_argnums or ())
        self._signatures: list[Signature] = []
        self._bindings: list[tuple[Binding, Signature]] = []
        self._copies, self._ledger = Copies(), Ledger(options)
        self._returned: tuple[Sequence[Input | None], list[int], Any] = ((), [], None)
        self._watch = config and config.watch(self)
        _STEPS.add(self)

    # Lazy: a decorator runs at import, and must not start JAX before `init_distributed` does.
    @functools.cached_property
    def _devices(self) -> Devices:
        return Devices.of(self._given_mesh, self.options)

    @functools.cached_property
    def _guard(self) -> distributed.CallGuard | None:
        several = self._devices.processes > 1
        return distributed.CallGuard(getattr(self, "__name__", "the step")) if several else None

    @property
    def mesh(self) -> Any:
        return self._devices.mesh

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _compat.is_tracing():
            raise StepError(
                "A wrapped step cannot run under jit, scan, vmap or grad: it places its arguments "
                "and keeps state between calls. Call it from Python, or put the loop inside the "
                "function that you wrap."
            )
        for watcher in tuple(self.watchers):
            watcher()
        self._ledger.review()
        call = self._flatten(args, kwargs, search=False)
        for binding, signature in self._bindings:
            if binding.matches(call):
                try:
                    return self._run(binding, signature, call, args, kwargs)
                except (TypeError, ValueError, RuntimeError) as error:
                    # The executable refuses state that is not as it was, before it touches any.
                    ran = isinstance(error, RuntimeError) and "deleted" not in str(error)
                    if ran or binding.still_fits(call):
                        raise
                    break
        call = self._flatten(args, kwargs)
        signature = self._signature(call)
        binding = Binding(signature.program, call, self._copies)
        self._bindings = [(binding, signature), *self._bindings[: _MAX_BINDINGS - 1]]
        return self._run(binding, signature, call, args, kwargs)

    def _run(
        self, binding: Binding, signature: Signature, call: Call, args: Any, kwargs: Any
    ) -> Any:
        program, ledger = binding.program, self._ledger
        watch = self._watch if program.analysis.trains else None
        if self._guard:
            shared = {name: call.leaves[i] for name, i in binding.shared.items()}
            self._guard.check(signature.text, shared)
        if watch:
            watch.before(args, kwargs)
        leaves, own = binding.run(call, self._own_arrays(program))
        if program.guard:
            ledger.record(own, program.guard.checked)
        if program.analysis.trains:
            ledger.steps += 1
            witness = weakref.ref(leaves[binding.witness]) if binding.witness is not None else None
            self._returned = binding.sources, list(map(id, leaves)), witness
        result = binding.rebuild(call, leaves)
        if watch:
            watch.after(result, program.analysis.rows)
        return result

    def _own_arrays(self, program: Program) -> Sequence[Any]:
        arrays = self._ledger.arrays if program.guard else ()
        if arrays and isinstance(arrays[0], np.ndarray):
            return [from_host(x, Layout.of(x.shape, None, self._devices)) for x in arrays]
        return arrays

    def _signature(self, call: Call) -> Signature:
        """Compiles the call if it is the first of its kind."""
        for i, leaf in enumerate(call.leaves):
            if spec_of(leaf) is None:
                require_hashable(leaf, lambda i=i: call.names(self._fn)[i])
        for signature in self._signatures:
            if signature.accepts(call):
                return signature
        devices, options = self._devices, self.options
        mesh = devices.mesh.abstract_mesh
        stager = Stager(self._fn, call, options.axis_name, mesh, bool(devices.model_axes))
        analysis = analyse(stager, options, devices.processes)
        if self._config:
            implied = self._config.for_step(analysis.rows, devices.count, analysis.trains)
            implied = {name: value for name, value in implied.items() if name not in self._explicit}
            options = dataclasses.replace(options, **implied)
        self._signatures.append(Signature(call, Program(analysis, call, devices, options)))
        return self._signatures[-1]

    def _program(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        return self._signature(self._flatten(args, kwargs)).program

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As `jax.jit`'s. Takes `jax.ShapeDtypeStruct`s too, and meshes that cannot run."""
        return self._program(args, kwargs).lowered

    def report(self, *args: Any, **kwargs: Any) -> Report:
        """Compiles the call, and says what lives where and what is sent. Runs nothing."""
        return Report.of(self._program(args, kwargs))

    def verify(self, *args: Any, **kwargs: Any) -> Verification:
        """Runs this call both wrapped and plain on one device, and raises if they differ.

        The arguments and the step's own state stay as they are.
        """
        call = self._flatten(args, kwargs)
        program = self._signature(call).program
        return verify(self._fn, call, program, self._own_arrays(program))

    @property
    def stats(self) -> Stats:
        """The loss scale, overflow, skipped steps and gradient norm after the latest call."""
        floats, counts = self._ledger.arrays
        return Stats(floats, counts, self._ledger.steps)

    def own_state(self) -> dict[str, np.ndarray]:
        """What a checkpoint must hold besides the user's state."""
        return self._ledger.state()

    def set_own_state(self, state: Mapping[str, Any]) -> None:
        self._ledger.restore(state)

    def roles_of(self, leaves: Sequence[Any]) -> list[Input | None]:
        """What each leaf is to the step, if the latest training call returned it as state."""
        sources, ids, witness = self._returned
        by_id = dict(zip(ids, sources)) if witness and witness() is not None else {}
        found = [by_id.get(id(leaf)) for leaf in leaves]
        # A weak reference to each leaf would slow every call, and an id may be used again.
        return [
            item if item and (spec := spec_of(leaf)) and spec.shape == item.value.shape else None
            for item, leaf in zip(found, leaves)
        ]


def step_of(leaves: Sequence[Any]) -> Step | None:
    """The step whose latest training call returned most of these leaves, if one did."""
    counts = {step: sum(item is not None for item in step.roles_of(leaves)) for step in _STEPS}
    best = max(counts, key=counts.__getitem__, default=None)
    return best if best is not None and 2 * counts[best] > len(leaves) else None
