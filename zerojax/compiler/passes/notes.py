"""Lets a model leave a sentence for the report, such as which kernel it has chosen.

The sentence travels in the traced step, since a cached trace does not run the model's Python.
"""

import jax
from jax.ad_checkpoint import checkpoint_name

from zerojax.compiler.analysis import Analysis

_PREFIX = "zerojax note: "


def noted(x: jax.Array, sentence: str) -> jax.Array:
    """`x` as it is."""
    return checkpoint_name(x, _PREFIX + sentence)


def apply(analysis: Analysis) -> None:
    names = dict.fromkeys(op.params["name"] for op in analysis.graph.walk() if op.name == "name")
    analysis.notes += [x.removeprefix(_PREFIX) for x in map(str, names) if x.startswith(_PREFIX)]
