"""Checks one wrapped step against the plain step on one device, on the hardware at hand."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from zerojax.binding import Binding, Copies
from zerojax.compiler.analysis import HALF, Input, analyse
from zerojax.compiler.call import Call
from zerojax.compiler.classify import Role
from zerojax.compiler.devices import Devices
from zerojax.compiler.program import Program
from zerojax.compiler.staging import Stager
from zerojax.distributed.arrays import is_key
from zerojax.errors import StepError
from zerojax.feedback import ErrorFeedback
from zerojax.options import Options
from zerojax.state import unshard
from zerojax.topology import data_mesh

# As a share of what the step changed. Adam turns the rounding of a gradient near zero into a whole
# update of the opposite sign, which half precision does to about one weight in a hundred.
_TOLERANCE, _HALF_TOLERANCE = 0.02, 0.3
# By the bits of `quantize`, as a share of the change in a whole part of the state.
_QUANTIZED_TOLERANCE = {8: 0.1, 4: 0.35}
_MATHS = ("precision", "loss_scale", "clip_norm", "skip_nonfinite", "batch_argnums", "axis_name")


@dataclasses.dataclass(frozen=True)
class Verification:
    """A comparison that passed.

    Attributes:
      error: The largest difference in any result, as a share of what the step changed in it.
      worst: The result that has it.
      quantization_error: What `quantize` adds, which `error` leaves out.
    """

    error: float
    worst: str
    tolerance: float
    quantization_error: float | None = None

    def __str__(self) -> str:
        text = f"Equal to the plain step: the largest error is {self.error:.1e}, in {self.worst}."
        if self.quantization_error is None:
            return text
        return f"{text} Quantization adds {self.quantization_error:.1%} of the step's change."


def verify(
    fn: Callable[..., Any], call: Call, program: Program, own: Sequence[Any]
) -> Verification:
    options, analysis = program.options, program.analysis
    if program.devices.processes > 1:
        raise StepError("verify() needs the whole batch and state in one process. Run it in one.")
    if options.microbatch_statistics:
        raise StepError("microbatch_statistics=True changes the numbers. Verify without it.")
    if program.compression and program.compression.has_begun(call.leaves, updates=0):
        raise StepError(
            "This state is past onebit_adam's warm-up, where compression changes the numbers. "
            "Verify a state from before freeze_step."
        )
    host = copy.copy(call)
    host.leaves = unshard(call.leaves)
    actual = coarse = unshard(list(_run(program, host, own)))
    if options.quantize:  # its noise would hide other faults, so they are looked for without it
        exact = dataclasses.replace(options, quantize=())
        stager = Stager.on(program.devices, fn, call, options.axis_name)
        twin = Program(analyse(stager, exact, 1), call, program.devices, exact)
        host.leaves = unshard(call.leaves)
        actual = unshard(list(_run(twin, host, own)))
    host.leaves = unshard(call.leaves)
    expected = unshard(list(_plain(fn, host, program, unshard(list(own)))))

    sources = Binding(program, host, Copies()).sources
    paths = iter(analysis.staged.output_paths())
    rows, changes = [], defaultdict(list)
    for static, item, ours, theirs in zip(analysis.staged.leaves, sources, actual, expected):
        if static is None:
            name = f"result{jax.tree_util.keystr(next(paths)[1:])}"
            ours, theirs = _numbers(ours), _numbers(theirs)
            before = _numbers(host.leaves[item.leaf]) if item and item.leaf is not None else 0
            role = item.role if item else name
            changes[role].append(_rms(np.nan_to_num(theirs - before)))
            same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
            difference = _rms(np.where(same, 0, np.nan_to_num(ours - theirs, nan=np.inf)))
            rounding = 1e-5 * _rms(np.nan_to_num(theirs))
            rows.append(
                (item.name if item else name, role, difference, changes[role][-1] + rounding)
            )
    # A leaf whose true gradient is zero changes by noise alone: judge it by its neighbours.
    errors = {
        name: difference / max(change, 0.5 * float(np.median(changes[role])), 1e-30)
        for name, role, difference, change in rows
    }
    half = any(out.dtype in HALF for op in analysis.graph.walk() for out in op.outs)
    tolerance = _HALF_TOLERANCE if half else _TOLERANCE
    worst = max(errors, key=errors.__getitem__, default="nothing")
    if errors.get(worst, 0) > tolerance:
        raise StepError(
            f"The wrapped step differs from the plain one: {worst} is off by {errors[worst]:.0%} "
            f"of its change, where rounding explains {tolerance:.0%}. Try stage=0 and "
            "microbatches=1 to narrow it down, and report it with the output of step.report()."
        )
    noise = _quantization_error(sources, host, coarse, actual) if options.quantize else None
    allowed = _QUANTIZED_TOLERANCE[options.bits("grads") or 8]
    if noise is not None and not noise <= allowed:
        raise StepError(
            f"The step equals the plain one without quantize, but with it is off by {noise:.0%} of "
            f"its change, where quantization explains {allowed:.0%}. Use 8 bits, or quantize only "
            "'weights' or only 'grads'."
        )
    return Verification(errors.get(worst, 0.0), worst, tolerance, noise)


def _quantization_error(
    sources: Sequence[Input | None], call: Call, coarse: Sequence[Any], exact: Sequence[Any]
) -> float:
    """In the optimizer's state, or if there is none in the weights.

    Adam's update hides a wrong scale and magnifies noise. Its momentum is linear in the gradient.
    """
    sums = defaultdict(lambda: np.zeros(2))
    for item, ours, theirs in zip(sources, coarse, exact):
        trained = item and item.role in (Role.PARAMETER, Role.OPTIMIZER)
        if item and trained and item.leaf is not None and item.value.is_float and item.value.shape:
            new, others = _numbers(theirs), (ours, call.leaves[item.leaf])
            sums[item.role] += [np.linalg.norm(_numbers(x) - new) ** 2 for x in others]
    off, moved = sums[Role.OPTIMIZER if sums[Role.OPTIMIZER][1] > 0 else Role.PARAMETER]
    return float(np.sqrt(off / moved)) if moved > 0 else 0.0


def _run(program: Program, call: Call, own: Sequence[Any]) -> Sequence[Any]:
    return Binding(program, call, Copies()).run(call, own, ErrorFeedback())[0]


def _plain(
    fn: Callable[..., Any], call: Call, program: Program, own: Sequence[Any]
) -> Sequence[Any]:
    """The leaves of the result on one device. Only options that change the maths still apply."""
    options, staged = program.options, program.analysis.staged
    device = program.devices.mesh.devices.flat[0]
    alone = data_mesh([device])
    stager = Stager.on(program.devices, fn, call, options.axis_name)
    # A step that names the mesh's axes is traced under it, and the passes drop its constraints.
    if options.precision or program.guard or options.axis_name or staged.under_mesh:
        kept = Options(stage=0, **{name: getattr(options, name) for name in _MATHS})
        analysis = analyse(stager, kept, 1)
        with jax.set_mesh(alone):
            return _run(Program(analysis, call, Devices.of(alone), kept), call, own)

    def flat(*arrays: Any) -> list[Any]:
        leaves, _ = stager.run(dict(zip(staged.specs, arrays)))
        return [leaf if static is None else 0 for leaf, static in zip(leaves, staged.leaves)]

    with jax.set_mesh(None):
        return jax.jit(flat)(*jax.device_put([call.leaves[i] for i in staged.specs], device))


def _numbers(leaf: Any) -> np.ndarray:
    array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _rms(x: np.ndarray) -> float:
    return float(np.linalg.norm(x) / np.sqrt(max(x.size, 1)))
