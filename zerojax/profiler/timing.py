"""Splits a traced step's device time into forward, backward, communication and update.

The trace names each instruction that ran, and the compiled program says where each came from. A
fusion counts as the phase of its last operation.
"""

import collections
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

PHASES = ("forward", "backward", "communication", "update", "other")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%?([\w.-]+) = .*?\s([a-z][\w-]*)\(")
_COLLECTIVE = re.compile(r"all.gather|all.reduce|all.to.all|reduce.scatter|collective.|^nccl", re.I)
_CONTAINERS = ("while", "conditional", "call")  # the trace lists their insides too


def _phase(op_name: str) -> str:
    if "transpose(" in op_name:
        return "backward"
    if "jvp(" in op_name:
        return "forward"
    return "update" if "/" in op_name else "other"


def _plain(name: str) -> str:
    """An instruction's name as GPU kernels spell it."""
    return re.sub(r"\W", "_", name)


def instruction_phases(hlo: str) -> dict[str, str | None]:
    """The phase of each instruction of a compiled program; None for control flow."""
    phases: dict[str, str | None] = {}
    for line in hlo.splitlines():
        if match := _INSTRUCTION.match(line):
            name, opcode = match.groups()
            origin = re.search(r'op_name="([^"]*)"', line)
            if _COLLECTIVE.match(opcode) or (
                opcode.startswith("async") and _COLLECTIVE.match(name)
            ):
                phases[_plain(name)] = "communication"
            elif opcode in _CONTAINERS:
                phases[_plain(name)] = None
            else:
                phases[_plain(name)] = _phase(origin[1] if origin else "")
    return phases


def _events(folder: Path) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    """Each instruction that ran: its device, its event and the event's statistics."""
    file = max(folder.rglob("*.xplane.pb"), key=lambda path: path.stat().st_mtime_ns)
    for plane in jax.profiler.ProfileData.from_file(str(file)).planes:
        for line in plane.lines:
            for event in line.events:
                stats = dict(event.stats)
                if plane.name.startswith("/device:"):
                    if line.name == "XLA Ops" or line.name.startswith("Stream"):
                        yield plane.name, event, stats
                elif "device_ordinal" in stats and "hlo_op" in stats:
                    yield stats["device_ordinal"], event, stats


def _covered(spans: list[tuple[float, float]]) -> float:
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def read(folder: Path, phases: dict[str, str | None]) -> tuple[float, dict[str, float]]:
    """Seconds from the first instruction to the last, and those of each phase on a mean device.

    Phases overlap where the hardware runs them side by side.
    """
    spans = collections.defaultdict(list)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "builtin type", DeprecationWarning)  # jaxlib's own
        for device, event, stats in _events(folder):
            # Within a CUDA graph, only the kernel's own name tells which instruction it is.
            names = (
                _plain(event.name.lstrip("%").partition(" ")[0]),
                _plain(stats.get("hlo_op", "")),
            )
            known = [phases[name] for name in names if name in phases]
            if _COLLECTIVE.match(event.name):
                phase = "communication"
            elif known and (known[0] or names[0] in phases):
                phase = known[0]
            else:
                phase = _phase(str(stats.get("name") or stats.get("tf_op") or ""))
            if phase:
                spans[device, phase].append((event.start_ns, event.start_ns + event.duration_ns))
    every = [span for some in spans.values() for span in some]
    devices = len({device for device, _ in spans}) or 1
    seconds: dict[str, float] = dict.fromkeys(PHASES, 0.0)
    for (_, phase), some in spans.items():
        seconds[phase] += _covered(some) / devices / 1e9
    elapsed = max(end for _, end in every) - min(start for start, _ in every) if every else 0.0
    return elapsed / 1e9, seconds
