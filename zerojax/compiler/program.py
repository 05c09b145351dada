"""One signature of a wrapped step: analysed, planned, rewritten, and handed to `jax.jit`."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from zerojax import kernel_checks
from zerojax.compiler import _compat, collector, plan, xla
from zerojax.compiler.analysis import Analysis, Input
from zerojax.compiler.call import Call
from zerojax.compiler.classify import Role
from zerojax.compiler.devices import Devices, for_user
from zerojax.compiler.evaluate import evaluate
from zerojax.compiler.graph import Value, is_ordered
from zerojax.compiler.homes import DiskHome
from zerojax.compiler.layout import Layout, pad, trim
from zerojax.compiler.passes import (
    accumulate,
    fuse,
    guard,
    normalize,
    notes,
    offload,
    onebit,
    own_kernels,
    pack,
    partition,
    precision,
    products,
    remat,
    replicate,
    residuals,
)
from zerojax.compiler.trace import user_line
from zerojax.disk.runner import Runner
from zerojax.errors import StepError, ZeroJaxWarning
from zerojax.options import DTYPES, Disk, Options


class Program:
    """The compiled form of one signature.

    Attributes:
      fed: The inputs that the executable takes, in order. The step's own state comes after them.
      donated: Those of them that it consumes.
      computed: The indices of the graph's outputs that it returns, in order, before the step's own
        state. The others are inputs that come back as they went in.
      results: The layout of each of those.
      guard: Set if the step has state of its own.
      left_in_fp32: The large products that `precision` does not round, with the reason.
      compression: Set if 1-bit Adam sends signs. Its errors are the last arguments and results.
      kernels: How many leaves each backend of a fused optimizer updates.
      faults: The kernels that were known to have failed their checks when it was built.
      offload: Set if some of the inputs are in host memory or on disk.
    """

    @collector.paused()
    def __init__(self, analysis: Analysis, call: Call, devices: Devices, options: Options) -> None:
        self.analysis, self.devices, self.options = analysis, devices, options
        _check(analysis, devices, options)
        _check_effects(analysis, options)
        onebit.check(analysis, devices, options)
        graph = analysis.graph
        normalize.apply(graph, devices)
        notes.apply(analysis)
        self._warnings = own_kernels.apply(analysis, devices, options.microbatches)
        if devices.platform == "cpu":
            products.apply(graph)
        self.plan = plan.make(analysis, devices, options, call.leaves)
        self.guard: guard.Guard | None = None
        if analysis.updates and (options.skips or options.clip_norm):
            self.guard = guard.apply(analysis, options, _random_state(analysis, call))
        scale = self.guard and self.guard.scale
        self.left_in_fp32: list[dict[str, Any]] = []
        if options.precision:
            dtype = np.dtype(DTYPES[options.precision])
            self.left_in_fp32 = precision.apply(analysis, dtype, scale)
        if options.remat:
            remat.apply(graph, options, devices)
        elif options.precision:
            residuals.apply(graph)
        if options.microbatches > 1:
            accumulate.apply(analysis, options, devices.count)
        self.compression = onebit.apply(analysis, self.plan, self.guard)
        self.errors = self.compression.errors if self.compression else {}
        gradients = [value for group in analysis.gradients for value in group]
        self.dims = partition.apply(graph, self.plan, gradients, scale)
        self._stored: dict[Value, Value] = {}  # padded twins of values, for the kernels to use
        # The kernels want whole shards on the devices. What is streamed waits for the link anyway.
        resident = {v: x for v, x in self.plan.layouts.items() if not x.store}
        fusable = {} if options.offload_params else resident
        self.kernels = fuse.apply(graph, devices, fusable, self._stored, analysis.notes)
        self.faults = kernel_checks.known()
        self.donated = [item for item in analysis.inputs if self._is_donated(item)]
        self.offload: offload.Offload | None = None
        if len(resident) < len(self.plan.layouts):
            self.offload = offload.apply(analysis, self.plan, self.donated)
        replicate.apply(analysis, self.plan)
        pack.apply(graph, self.plan)
        self._choose_interface()

    def _is_donated(self, item: Input) -> bool:
        if not (self.options.donate and item.spent and item.output is not None):
            return False
        # The old state is to outlive a disk that fails, unless that takes memory.
        stores = (self.options.offload_optimizer, self.options.offload_params)
        on_disk = isinstance(self.plan.layouts[item.value].store, Disk)
        if on_disk or (
            any(isinstance(x, Disk) for x in stores) and not self.plan.is_large(item.value)
        ):
            return False
        return self.analysis.graph.outputs[item.output].dtype == item.value.dtype

    def _choose_interface(self) -> None:
        analysis, graph = self.analysis, self.analysis.graph
        own = len(graph.inputs) - len(analysis.inputs)
        outputs = graph.outputs[: len(graph.outputs) - own]
        read = {value for op in graph.ops for value in op.reads}
        kept = set(graph.inputs) - {item.value for item in self.donated}
        kept -= {item.value for item in analysis.inputs if item.leaf is None}
        self.computed = [i for i, value in enumerate(outputs) if value not in kept]
        read.update(outputs[i] for i in self.computed)
        self.fed = [
            item
            for item in analysis.inputs
            if item.value in read or item.replaced or (analysis.trains and item.role is Role.FROZEN)
        ]
        self._state = {item.output: item for item in analysis.inputs if item.replaced}
        self.results = [self._result_layout(i) for i in self.computed]

    def _result_layout(self, index: int) -> Layout:
        if index in self._state:
            return self.plan.layouts[self._state[index].value]
        value, devices = self.analysis.graph.outputs[index], self.devices
        if value.axis is not None and value.shape[value.axis] % devices.count == 0:
            sharding = NamedSharding(devices.mesh, devices.rows(value.axis))
            return Layout(value.shape, value.shape, sharding)
        sharded = self.options.stage >= 2 and self.plan.is_large(value)
        layout = Layout.of(value.shape, self.dims[value] if sharded else None, devices)
        return Layout.of(value.shape, None, devices) if layout.is_padded else layout

    def _run(self, *arrays: Any) -> list[Any]:
        graph = self.analysis.graph
        given = {
            item.value: x if self.plan.layouts[item.value].store else trim(x, item.value.shape)
            for item, x in zip(self.fed, arrays)
        }
        own = arrays[len(self.fed) :]
        args = [given.get(item.value) for item in self.analysis.inputs]
        env = {
            self._stored[i.value]: x for i, x in zip(self.fed, arrays) if i.value in self._stored
        }
        outputs = evaluate(graph, [*args, *own], env)
        for i, layout in zip(self.computed, self.results):
            twin = self._stored.get(graph.outputs[i])
            if twin and twin.shape == layout.stored_shape:
                outputs[i] = env[twin]
        results = [
            outputs[i] if layout.store else pad(outputs[i], layout.stored_shape)
            for i, layout in zip(self.computed, self.results)
        ]
        return results + outputs[len(outputs) - len(own) :]

    @functools.cached_property
    @collector.paused()
    def traced(self) -> jax.stages.Traced:
        graph, devices = self.analysis.graph, self.devices
        own = graph.inputs[len(self.analysis.inputs) :]
        values = [item.value for item in self.fed] + own
        ledger = own[: len(own) - len(self.errors)]
        own_layouts = [*(Layout.of(v.shape, None, devices) for v in ledger), *self.errors.values()]
        layouts = [self.plan.layouts[item.value] for item in self.fed] + own_layouts
        donated = {*(item.value for item in self.donated), *own[len(ledger) :]}

        def zerojax_step(*arrays: Any) -> list[Any]:
            return self._run(*arrays)

        jitted = jax.jit(
            zerojax_step,
            out_shardings=[for_user(_shape(x, bool).sharding) for x in self.results + own_layouts],
            donate_argnums=[i for i, value in enumerate(values) if value in donated],
            keep_unused=True,
            compiler_options=xla.compiler_options(devices, self.options, bool(self.offload))
            or None,
        )
        shapes = [_shape(layout, value.dtype) for value, layout in zip(values, layouts)]
        with jax.sharding.use_abstract_mesh(devices.mesh.abstract_mesh):
            return jitted.trace(*shapes)

    @functools.cached_property
    @collector.paused()
    def lowered(self) -> jax.stages.Lowered:
        devices = self.devices
        on_disk = any(isinstance(self.plan.layouts[item.value].store, Disk) for item in self.fed)
        if on_disk and devices.platform not in ("cpu", jax.default_backend()):
            raise StepError(
                "A step that offloads to disk only compiles where it can run. To plan for other "
                "devices, offload to 'host': the folder needs twice the host bytes at most."
            )
        for text in self._warnings:  # Not sooner: stage="auto" builds programs that it discards.
            warnings.warn(text, ZeroJaxWarning, stacklevel=2)
        kernel_checks.warn()
        traced = self.traced
        with jax.sharding.use_abstract_mesh(devices.mesh.abstract_mesh):
            if isinstance(devices.mesh, AbstractMesh):
                platform = {"gpu": "cuda"}.get(devices.platform, devices.platform)
                return traced.lower(lowering_platforms=(platform,))
            return traced.lower()

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        lowered = self.lowered
        try:
            compiled = lowered.compile()
        except (RuntimeError, TypeError, ValueError) as error:
            if rejection := xla.rejection(error, self.options):
                raise rejection from error
            raise
        _compat.accept_packed_arguments(compiled)
        return compiled

    @functools.cached_property
    def executable(self) -> Callable[..., list[Any]]:
        """`compiled`, taking and returning the leaves on disk in place of their tokens."""
        if self.offload is None:
            return self.compiled
        homes, graph = self.offload.homes, self.analysis.graph

        def on_disk(values: Sequence[Value]) -> dict[int, DiskHome]:
            return {i: x for i, v in enumerate(values) if isinstance(x := homes.get(v), DiskHome)}

        arguments = on_disk([item.value for item in self.fed])
        if not arguments:
            return self.compiled
        results = on_disk([graph.outputs[i] for i in self.computed])
        made = [*results.values(), *(x for x in self.offload.gradients if isinstance(x, DiskHome))]
        return Runner(lambda: self.compiled, self.offload.traffic, arguments, results, made)


def _shape(layout: Layout, dtype: Any) -> jax.ShapeDtypeStruct:
    """What the executable takes or returns for a leaf."""
    sharding = layout.sharding
    if isinstance(layout.store, Disk):
        return jax.ShapeDtypeStruct((), np.int32, sharding=NamedSharding(sharding.mesh, P()))
    if layout.store and sharding.memory_kind is None:  # devices that are only compiled for drop it
        mesh = sharding.mesh.abstract_mesh
        sharding = NamedSharding(mesh, sharding.spec, memory_kind="pinned_host")
    return jax.ShapeDtypeStruct(layout.stored_shape, dtype, sharding=sharding)


def _random_state(analysis: Analysis, call: Call) -> set[Value]:
    """The keys and counters of NNX's random streams."""
    if call.objects is None:
        return set()
    paths, objects = call.paths(), call.objects
    inputs = [(item.value, paths[item.leaf]) for item in analysis.inputs if item.leaf is not None]
    return {value for value, path in inputs if path[0].idx == 2 and objects.is_random(path[1].idx)}


def _check(analysis: Analysis, devices: Devices, options: Options) -> None:
    batch: Sequence[Input] = [item for item in analysis.inputs if item.axis is not None]
    parts = devices.count * options.microbatches
    if options.axis_name and options.batch_argnums is None and _has_device_axis(batch, devices):
        raise StepError(
            f"{batch[0].name} has shape {batch[0].value.shape}, which looks like pmap's "
            "[devices, rows, ...]. Reshape it to [rows, ...]. If it does have one row a device, "
            "say so with batch_argnums=."
        )
    obstacle = analysis.obstacle
    for item in batch:
        rows = item.value.shape[item.axis or 0]
        if rows % parts == 0:
            continue
        if not analysis.plain_batch and options.microbatches == 1:
            item.axis = (
                None  # nodes and edges of graphs, say, whose counts are not the user's choice
            )
            obstacle = f"{item.name} has {rows} rows, which do not divide over the devices"
            continue
        sizes = " or ".join(str(n) for n in (rows - rows % parts, rows + -rows % parts) if n)
        micro = f" x {options.microbatches} micro-batches" if options.microbatches > 1 else ""
        raise StepError(
            f"{item.name} has {rows} rows, which cannot be split over {devices.count} devices"
            f"{micro}. Use a multiple of {parts} rows, such as {sizes}: pad the batch and mask the "
            "loss if need be."
        )
    if obstacle and devices.count > 1 and options.microbatches == 1:
        warnings.warn(
            f"The batch cannot be followed through this step: {obstacle}. Its results are right "
            "and its state is sharded, but XLA alone places its activations and reduces its "
            "gradients, which may be slower and take more memory.",
            ZeroJaxWarning,
            stacklevel=6,
        )


def _check_effects(analysis: Analysis, options: Options) -> None:
    """JAX cannot lower a program that has both an ordered callback and host memory."""
    names = ("offload_optimizer", "offload_params", "saved_activations")
    for name in (name for name in names if getattr(options, name) == "host"):
        for op in analysis.graph.walk():
            if op.params.get("ordered") or (op.name == "debug_callback" and is_ordered(op)):
                raise StepError(
                    f"{user_line(op)} makes an ordered callback, which JAX cannot compile beside "
                    f"{name}='host'. Drop ordered=True, or return the value and print it outside."
                )


def _has_device_axis(batch: Sequence[Input], devices: Devices) -> bool:
    leading = {item.value.shape[:2] for item in batch}
    deep = any(len(item.value.shape) > 2 for item in batch)
    return len(leading) == 1 and deep and min(leading)[0] == devices.count
