"""What a compiled step keeps on each device, and what it sends."""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh

from zerojax.compiler import hlo
from zerojax.compiler.classify import Role
from zerojax.compiler.layout import Layout
from zerojax.compiler.plan import SHARDED_FROM
from zerojax.compiler.program import Program
from zerojax.options import DTYPES, Options
from zerojax.units import format_bytes

_SHOWN = 5  # replicated leaves in the printed form


@dataclasses.dataclass(frozen=True)
class Report:
    """Print it, or take `to_dict()`.

    Attributes:
      options: Those that differ from the defaults, and the stage.
      roles: The role of each array that the step takes, by name.
      bytes_per_device: By role. Gradients exist during the step only, among the temporaries.
      host_bytes: By role, what each device has offloaded to host memory, on top of the above.
      disk_bytes: The same for disk. A step also needs room for the new state beside the old.
      unsharded_bytes: By role, what one device would hold without ZeRO.
      temporary_bytes: XLA's working memory: activations, gradients and gathered weights. This and
        the next two are None for a mesh that cannot be compiled for.
      peak_bytes: Arguments, results that do not replace them, and temporaries.
      collectives: By kind: how many one step runs, and the bytes of their whole arrays.
      replicated: The large leaves that every device holds whole, largest first, with the reason.
      optimizer_kernel: What runs a fused optimizer's update, if there is one.
    """

    devices: int
    platform: str
    options: dict[str, Any]
    roles: dict[str, str]
    bytes_per_device: dict[str, int]
    host_bytes: dict[str, int]
    disk_bytes: dict[str, int]
    unsharded_bytes: dict[str, int]
    temporary_bytes: int | None
    peak_bytes: int | None
    collectives: dict[str, dict[str, Any]] | None
    replicated: list[dict[str, Any]]
    optimizer_kernel: str | None
    notes: list[str]

    @classmethod
    def of(cls, program: Program) -> "Report":
        analysis, plan, options = program.analysis, program.plan, program.options
        held: Counter[str] = Counter()
        whole: Counter[str] = Counter()
        host: Counter[str] = Counter()
        disk: Counter[str] = Counter()
        for item in program.fed:
            layout = plan.layouts[item.value]
            where = {None: held, "host": host}.get(layout.store, disk)
            where[item.role.value] += layout.size_per_device * item.value.dtype.itemsize
            whole[item.role.value] += item.value.nbytes
        for value in (value for group in analysis.gradients for value in group):
            sharded = options.stage >= SHARDED_FROM[Role.GRADIENT] and plan.is_large(value)
            layout = Layout.of(value.shape, program.dims[value] if sharded else None, plan.devices)
            dtype = options.accumulator_dtype if options.microbatches > 1 else options.precision
            itemsize = np.dtype(DTYPES[dtype] if dtype else value.dtype).itemsize
            held[Role.GRADIENT.value] += layout.size_per_device * itemsize
            whole[Role.GRADIENT.value] += value.size * itemsize
        for home in program.offload.gradients if program.offload else ():
            where = host if home.layout.store == "host" else disk
            where[Role.GRADIENT.value] += home.bytes_per_device
            held[Role.GRADIENT.value] = max(0, held[Role.GRADIENT.value] - home.bytes_per_device)
        roles = [role.value for role in Role if role in whole]
        replicated = [
            {"name": item.name, "bytes": item.value.nbytes, "reason": plan.reasons[item.value]}
            for item in program.fed
            if item.value in plan.reasons
        ]
        temporary, peak, collectives = _compiled_figures(program)
        fields = dataclasses.fields(Options)
        changed = [
            f.name for f in fields if f.name == "stage" or getattr(options, f.name) != f.default
        ]
        return cls(
            devices=plan.devices.mesh.size,
            platform=plan.devices.platform,
            options={name: _plain(getattr(options, name)) for name in changed},
            roles={item.name: item.role.value for item in analysis.inputs},
            bytes_per_device={role: held[role] for role in roles},
            host_bytes={role: host[role] for role in roles if role in host},
            disk_bytes={role: disk[role] for role in roles if role in disk},
            unsharded_bytes={role: whole[role] for role in roles},
            temporary_bytes=temporary,
            peak_bytes=peak,
            collectives=collectives,
            replicated=sorted(replicated, key=lambda leaf: -leaf["bytes"]),
            optimizer_kernel=_kernel(program.kernels),
            notes=[f"The batch was not followed: {analysis.obstacle}."]
            if analysis.obstacle
            else [],
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        lines = [f"{options} on {self.devices} {self.platform.upper()} device(s)", ""]
        columns = {"per device": self.bytes_per_device, "host": self.host_bytes}
        columns |= {"disk": self.disk_bytes, "unsharded": self.unsharded_bytes}
        columns = {title: sizes for title, sizes in columns.items() if sizes}
        lines.append(" " * 12 + "".join(f"{title:>12}" for title in columns))
        for role in self.bytes_per_device:
            cells = (format_bytes(sizes.get(role, 0)) for sizes in columns.values())
            lines.append(f"{role:12}" + "".join(f"{cell:>12}" for cell in cells))
        for name, size in (("temporaries", self.temporary_bytes), ("peak", self.peak_bytes)):
            if size is not None:
                lines.append(f"{name:12}{format_bytes(size):>12}")
        if self.collectives:
            lines += ["", "Collectives in one step:"]
            for kind, entry in self.collectives.items():
                size, dtypes = format_bytes(entry["bytes"]), ", ".join(entry["dtypes"])
                lines.append(f"  {kind:20}{entry['count']:>6}{size:>12}  {dtypes}")
        if self.replicated:
            total = format_bytes(sum(leaf["bytes"] for leaf in self.replicated))
            lines += ["", f"Whole on every device: {len(self.replicated)} large leaves, {total}"]
            for leaf in self.replicated[:_SHOWN]:
                lines.append(f"  {leaf['name']}, {format_bytes(leaf['bytes'])}: {leaf['reason']}")
        if self.optimizer_kernel:
            lines += ["", f"Fused optimizer: {self.optimizer_kernel}"]
        return "\n".join([*lines, *self.notes])

    __repr__ = __str__


def _plain(value: Any) -> Any:
    return repr(value) if dataclasses.is_dataclass(value) else value


def _kernel(counts: dict[str, int]) -> str | None:
    if len(counts) <= 1:
        return next(iter(counts), None)
    return ", ".join(f"{name} ({count} leaves)" for name, count in Counter(counts).most_common())


def _compiled_figures(program: Program) -> tuple[int | None, int | None, dict[str, Any] | None]:
    if isinstance(program.devices.mesh, AbstractMesh):
        return None, None, None
    memory: Any = program.compiled.memory_analysis()
    kinds: dict[str, Any] = {}
    for found in hlo.collectives(program.compiled.as_text() or "", program.devices.mesh.size):
        entry = kinds.setdefault(found.kind, {"count": 0, "bytes": 0, "dtypes": []})
        entry["count"] += found.times
        entry["bytes"] += found.times * found.bytes
        entry["dtypes"] = sorted({*entry["dtypes"], *found.dtypes})
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.temp_size_in_bytes, peak + memory.temp_size_in_bytes, kinds
