"""Finds the fastest stage, micro-batch count, remat and offload that fit in a budget.

Candidates are tried in order of estimated time. One whose estimated memory fits is compiled, and
XLA's figure decides. That figure also corrects the estimates of the candidates that are like it.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.sharding import AbstractMesh

from zerojax import hardware
from zerojax.compiler.devices import Devices
from zerojax.compiler.program import Program
from zerojax.errors import ConfigError, StepError, ZeroJaxError, is_out_of_memory
from zerojax.planning import budget as budgets
from zerojax.planning import memory
from zerojax.planning.candidates import Subject
from zerojax.planning.memory import Memory
from zerojax.planning.timing import Clock
from zerojax.units import format_bytes, format_keywords

# What estimated temporaries are multiplied by, after each compilation that did not fit. Hopeful at
# first, since a wrong guess then costs one compilation and not the speed of the whole run.
_CAUTION = (0.7, 0.9, 0.95, 1.0, 1.1, 1.3)
_LAST_RESORTS = 3


class Candidate(NamedTuple):
    """The options that are chosen. The first three decide where the state lives."""

    stage: int
    offload_optimizer: Any = None
    offload_params: Any = None
    remat: str | None = None
    saved_activations: str = "device"
    microbatches: int = 1

    def keeps_state_as(self, other: "Candidate") -> bool:
        return self[:3] == other[:3]

    def holds_no_more_than(self, other: "Candidate") -> bool:
        offloads = all(mine or not theirs for mine, theirs in zip(self[1:3], other[1:3]))
        return offloads and self.stage >= other.stage

    def changed(self) -> dict[str, Any]:
        """As keywords of `wrap`, without those that are its defaults."""
        defaults = self._field_defaults
        return {k: v for k, v in self._asdict().items() if k not in defaults or v != defaults[k]}

    def __str__(self) -> str:
        return format_keywords(self.changed())


class Found(NamedTuple):
    candidate: Candidate
    memory: Memory
    program: Program


class NothingFits(StepError):
    """No candidate fits in the budget. The message says what would."""


@dataclasses.dataclass
class Search:
    """One search for one signature.

    Attributes:
      compiles: Whether XLA confirms the estimates.
      share: Gives every process's value of a number, so that all take the same turns.
      timer: By default, for the subject's own devices.
      host: The host memory that each device may offload to, if not what it has here.
    """

    subject: Subject
    budget: int
    compiles: bool = True
    share: Callable[[int], Sequence[int]] = lambda value: [value]
    timer: Clock | None = None
    host: int | None = None

    def __post_init__(self) -> None:
        subject, devices = self.subject, self.subject.devices
        self.budget = min(self.share(self.budget))
        self._host = min(self.share(self.host or budgets.on_host(devices)))
        self.compiles &= not isinstance(devices.mesh, AbstractMesh)
        default = hardware.CPU if devices.platform == "cpu" else hardware.named("H100")
        timer = self.timer or Clock(
            subject.analysis, devices, budgets.hardware_of(devices) or default
        )
        free = "microbatches" not in subject.given
        self._counts = subject.microbatch_counts() if free else [subject.options.microbatches]
        # With these, a count that we chose would change the result. Without, it is refused.
        self._fixed = {"microbatch_statistics": False} if free else {}
        self._estimates: dict[Candidate, Memory | ZeroJaxError] = {}
        self._measured: dict[Candidate, Memory] = {}
        seconds = {}
        for candidate in self._all():
            try:
                options = subject.options_with(**candidate._asdict())
            except ConfigError:  # an option of the user's needs a higher stage
                continue
            seconds[candidate] = timer.seconds(options)
        self._ranked = sorted(seconds, key=seconds.__getitem__)

    def _all(self) -> Iterable[Candidate]:
        options, given, devices = self.subject.options, self.subject.given, self.subject.devices
        trains = self.subject.analysis.trains
        # A CPU's host memory is its own, so only a budget makes offloading worth anything.
        offloads = trains and (devices.platform != "cpu" or options.memory_budget is not None)

        def choices(name: str, other: Any, allowed: bool) -> tuple[Any, ...]:
            current = getattr(options, name)
            return (current, other) if allowed and name not in given else (current,)

        for values in itertools.product(
            range(4),
            choices("offload_optimizer", "host", offloads),
            choices("offload_params", "host", offloads),
            choices("remat", "layers", trains),
            choices("saved_activations", "host", offloads and devices.platform != "cpu"),
            self._counts,
        ):
            found = Candidate(*values)
            ours = found.offload_params and not given & {"offload_params", "offload_optimizer"}
            if not (ours and not found.offload_optimizer):
                yield found

    def run(self, current: Candidate | None = None) -> Found:
        """State that lives as `current` says stays so if it can, and otherwise only shrinks."""
        pool = self._ranked
        if current and (same := [c for c in pool if c.keeps_state_as(current)]):
            if found := self._first_to_fit(same):
                return found
            pool = [c for c in pool if c.holds_no_more_than(current)]
        if found := self._first_to_fit(pool):
            return found
        raise self._failure(pool)

    def _first_to_fit(self, pool: Sequence[Candidate]) -> Found | None:
        for caution in _CAUTION if self.compiles else (1.0,):
            candidate = self._next(pool, caution)
            if candidate is None:
                break
            if self._fits((found := self._measure(candidate)).memory):
                return found
        for candidate in self._last_resorts(pool):
            if candidate not in self._measured and self._fits(
                (found := self._measure(candidate)).memory
            ):
                return found
        return None

    def _next(self, pool: Sequence[Candidate], caution: float) -> Candidate | None:
        """The fastest that has not been tried, and is expected to fit."""

        def expected(candidate: Candidate) -> bool:
            if self.subject.least_state(*candidate[:3]) > self.budget:
                return False
            found = self._expected(candidate, caution)
            return found is not None and self._fits(found)

        members, missed = set(pool), False
        for candidate in pool:
            if candidate in self._measured:
                continue
            # Each estimate runs the passes, so one of the leanest answers for many.
            lean = (
                [c for c in self._leanest(candidate, members) if self._estimate(c)]
                if missed
                else []
            )
            hopeful = not lean or any(map(expected, lean))
            if hopeful and expected(candidate) and self._estimate(candidate):
                return candidate
            missed = bool(self._estimates)
        return None

    def _leanest(self, like: Candidate, members: set[Candidate]) -> list[Candidate]:
        """With its offloading, and all else as far as it goes. One pass needs no accumulator."""
        for stage, remat in itertools.product((3, like.stage), ("layers", like.remat)):
            ends = dict.fromkeys((self._counts[-1], self._counts[0]))
            lean = [like._replace(stage=stage, remat=remat, microbatches=count) for count in ends]
            if lean[0] in members:
                return lean
        return []

    def _estimate(self, candidate: Candidate) -> Memory | None:
        if candidate not in self._estimates:
            self._estimates[candidate] = self.subject.estimate(**candidate._asdict(), **self._fixed)
        found = self._estimates[candidate]
        return found if isinstance(found, Memory) else None

    def _interpolated(self, candidate: Candidate) -> Memory | None:
        """From two micro-batches on, the temporaries are a + b / count."""
        counts, count = self._counts, candidate.microbatches
        if count not in counts[2:-1] or candidate in self._estimates:
            return self._estimate(candidate)
        low, high = (self._estimate(candidate._replace(microbatches=counts[i])) for i in (1, -1))
        if low is None or high is None:
            return low and self._estimate(candidate)
        share = (1 / count - 1 / counts[-1]) / (1 / counts[1] - 1 / counts[-1])
        temporary = high.temporary + share * (low.temporary - high.temporary)
        return dataclasses.replace(high, temporary=round(temporary))

    def _expected(self, candidate: Candidate, caution: float = 1.0) -> Memory | None:
        if (found := self._interpolated(candidate)) is None:
            return None
        scale = caution * self._correction(candidate)
        return dataclasses.replace(found, temporary=round(found.temporary * scale))

    def _correction(self, candidate: Candidate) -> float:
        """How far off the estimate was for the most similar candidate that has been compiled."""

        def likeness(other: Candidate) -> int:
            return sum(a == b for a, b in zip(candidate, other))

        nearest = max(reversed(self._measured), key=likeness, default=None)
        if nearest is None or not (estimate := self._estimate(nearest)):
            return 1.0
        return max(self._measured[nearest].temporary, 1) / max(estimate.temporary, 1)

    def _fits(self, found: Memory) -> bool:
        ours = not self.subject.given & {"offload_optimizer", "offload_params"}
        return found.peak <= self.budget and not (ours and found.offloaded > self._host)

    def _measure(self, candidate: Candidate) -> Found:
        estimate = self._estimate(candidate)
        assert estimate is not None
        found, program = estimate, self.subject.program(**candidate._asdict(), **self._fixed)
        if self.compiles:
            try:
                found = memory.compiled(program)
            except (RuntimeError, ValueError) as error:
                if not is_out_of_memory(error):
                    raise
                found = dataclasses.replace(found, temporary=max(found.temporary, self.budget))
        found = dataclasses.replace(found, temporary=max(self.share(found.temporary)))
        self._measured[candidate] = found
        return Found(candidate, found, program)

    def _last_resorts(self, pool: Sequence[Candidate]) -> list[Candidate]:
        """They do not depend on the budget, so one that an error names will be tried again."""
        ends = (self._counts[0], self._counts[-1])
        sizes: dict[Candidate, int] = {}
        for stage in (3, 2, 1, 0):
            same = [c for c in pool if c.stage == stage and c.microbatches in ends]
            for remat in sorted({c.remat for c in same}, key=lambda x: x is None):
                for candidate in (c for c in same if c.remat == remat):
                    found = self._estimate(candidate)
                    if found and self._fits(Memory(0, 0, found.offloaded)):
                        sizes[candidate] = found.peak
                if sizes:
                    return sorted(sizes, key=sizes.__getitem__)[:_LAST_RESORTS]
        return []

    def _failure(self, pool: Sequence[Candidate]) -> ZeroJaxError:
        tried = self._last_resorts(pool)
        if not tried:
            refusals = (x for x in self._estimates.values() if isinstance(x, ZeroJaxError))
            return next(refusals, NothingFits("The state fits neither the devices nor the host."))
        best = min(tried, key=lambda candidate: self._measured[candidate].peak)
        need = self._measured[best]
        ways = [f"a budget of {need.peak:,} bytes"]
        if count := self._enough_devices(best):
            ways.append(f"by estimate {count} devices")
        kept = sorted(self.subject.given & set(Candidate._fields[1:]))
        if kept:
            ways.append(f"perhaps leaving {' and '.join(kept)} open")
        return NothingFits(
            f"Nothing fits in {format_bytes(self.budget)} a device. The leanest choice, {best}, "
            f"needs {format_bytes(need.peak)}, of which {format_bytes(need.state)} is state and "
            f"batch. What would work: {', or '.join(ways)}."
        )

    def _enough_devices(self, best: Candidate) -> int | None:
        """The fewest, by doubling, over which the same batch would fit."""
        subject, mesh = self.subject, self.subject.devices.given.abstract_mesh
        rows, factor = subject.analysis.rows or 0, 2
        if mesh.shape.keys() != {*subject.devices.data_axes}:
            return None  # the traced step names the sizes of its other axes
        while rows and rows % (count := factor * mesh.size) == 0:
            wider = mesh.update(axis_sizes=(factor * mesh.axis_sizes[0], *mesh.axis_sizes[1:]))
            passes = math.gcd(best.microbatches, rows // count)
            changes = best._replace(microbatches=passes)._asdict() | self._fixed
            found = dataclasses.replace(subject, devices=Devices.of(wider)).estimate(**changes)
            if isinstance(found, ZeroJaxError):
                return None
            if found.state + found.temporary * max(1, self._correction(best)) <= self.budget:
                return count
            factor *= 2
        return None
