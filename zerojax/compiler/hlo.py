"""Reads the collectives out of a compiled program's text."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Iterator

_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf" = (.*?) ({_KINDS})(-start)?\(")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEE = re.compile(r"(?:body|calls|to_apply|true_computation|false_computation)=%?([\w.-]+)")
_BRANCHES = re.compile(r"branch_computations=\{([^}]*)\}")
_TRIPS = re.compile(r"known_trip_count\W+n\W+(\d+)")
_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) \(.*\{$")
# Groups are listed, given as the shape of an array of ranks, or as axes of a mesh.
_LISTED = re.compile(r"replica_groups=\{\{([\d,]*)\}")
_SHAPED = re.compile(r"replica_groups=\[\d+,(\d+)\]")
_MESH = re.compile(r"replica_groups=mesh\[([^\]]*)\].*?\{([^}]*)\}")


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective of a program.

    Attributes:
      bytes: The size of the whole arrays: after a gather, before a reduction.
      group: How many devices take part in each instance of it.
      times: How often a step runs it. Both branches of a `cond` count.
    """

    kind: str
    dtypes: tuple[str, ...]
    bytes: int
    group: int
    times: int


def collectives(text: str, devices: int) -> list[Collective]:
    computations: dict[str, list[str]] = {}
    entry, lines = "", []
    for line in text.splitlines():
        if header := _HEADER.match(line):
            lines = computations[header[2]] = []
            entry = header[2] if header[1] else entry
        else:
            lines.append(line)

    def visit(name: str, times: int) -> Iterator[Collective]:
        for line in computations.get(name, ()):
            if found := _COLLECTIVE.search(line):
                yield _describe(found, _group(line, devices), times)
            elif "-done(" not in line:
                trips = _TRIPS.search(line)
                callees = _CALLEE.findall(line)
                callees += [n.strip(" %") for m in _BRANCHES.findall(line) for n in m.split(",")]
                for callee in callees:
                    yield from visit(callee, times * int(trips[1] if trips else 1))

    return list(visit(entry, 1))


def _group(line: str, devices: int) -> int:
    if listed := _LISTED.search(line):
        return listed[1].count(",") + 1
    if shaped := _SHAPED.search(line):
        return int(shaped[1])
    if mesh := _MESH.search(line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        used = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes[name]) for name, part in used)
    return devices


def _describe(found: re.Match[str], group: int, times: int) -> Collective:
    arrays = _ARRAY.findall(found[1])
    kind = found[2]
    if found[3] and (kind in ("all-gather", "reduce-scatter") or found[1].startswith("((")):
        # The start of an asynchronous collective returns its operands, then its results.
        arrays = arrays[len(arrays) // 2 :]
    elif found[3] and kind == "collective-permute":
        arrays = arrays[:1]
    sizes: Counter[str] = Counter()
    for dtype, bits, dims in arrays:
        sizes[dtype] += math.prod(int(n) for n in dims.split(",") if n) * int(bits or 8) // 8
    total = sizes.total() * (group if kind == "reduce-scatter" else 1)
    return Collective(kind, tuple(dtype for dtype, _ in sizes.most_common()), total, group, times)
