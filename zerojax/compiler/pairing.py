"""Finds the state of a step: which result comes back as which argument.

Position does not tell, and neither does shape: weights, moments and averages all look alike. So a
subtree of the arguments is paired with the subtree of the results that has the same keys, and among
several such, with the one that is computed from it most directly.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from zerojax.compiler.flow import Edge, Flow
from zerojax.compiler.graph import PRODUCTS, Graph

Path = tuple[str, ...]


def pair(
    graph: Graph, flow: Flow, input_paths: Sequence[Path], output_paths: Sequence[Path]
) -> dict[int, int]:
    """Maps inputs of `graph` to outputs. Each path starts with two keys that name an argument.

    A pair may differ in shape, if most of its subtree does not.
    """
    endings: dict[Path, list[int]] = defaultdict(list)
    for j, path in enumerate(output_paths):
        for start in range(1, len(path) + 1):
            endings[path[start:]].append(j)

    def elementwise(edge: Edge) -> bool:
        return edge.src.shape == edge.dst.shape and edge.op.name not in PRODUCTS

    reach = [flow.downstream([value], elementwise) for value in graph.inputs]

    def distance(i: int, j: int) -> float:
        # A step that returns both the new weights and the old ones carries the new.
        return reach[i].get(graph.outputs[j], math.inf) or 1.5

    pairs: dict[int, int] = {}
    waiting, depth = list(range(len(input_paths))), 2
    while waiting:
        groups: dict[Path, list[int]] = defaultdict(list)
        for i in waiting:
            groups[input_paths[i][:depth]].append(i)
        candidates = []
        for group in groups.values():
            by_prefix: dict[Path, dict[int, int]] = defaultdict(dict)
            for i in group:
                rest = input_paths[i][depth:]
                for j in endings.get(rest, ()):
                    by_prefix[output_paths[j][: len(output_paths[j]) - len(rest)]][i] = j
            for found in by_prefix.values():
                near = [d for i, j in found.items() if (d := distance(i, j)) < math.inf]
                alike = sum(
                    graph.inputs[i].shape == graph.outputs[j].shape for i, j in found.items()
                )
                keyed = depth == 2 and len(input_paths[group[0]]) > depth
                if 2 * len(found) > len(group) and (near or (keyed and 2 * alike > len(group))):
                    mean = sum(near) / len(near) if near else math.inf
                    candidates.append(((-len(near) / len(group), -len(near), mean), found))
        taken = set(pairs.values())
        for _, found in sorted(candidates, key=lambda candidate: candidate[0]):
            if pairs.keys().isdisjoint(found) and taken.isdisjoint(found.values()):
                pairs.update(found)
                taken.update(found.values())
        waiting = [i for i in waiting if i not in pairs and len(input_paths[i]) > depth]
        depth += 1
    return pairs
