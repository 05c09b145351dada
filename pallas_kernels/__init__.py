"""Fused Adam and LAMB: one arithmetic, launched by Mosaic GPU, by Mosaic TPU or through XLA."""

from pallas_kernels.arithmetic import Hyper, Rule
from pallas_kernels.backends import Backend, backend_for
from pallas_kernels.optimizers import leaf_update, sums_of_squares, update_in_place

__all__ = [
    "Backend",
    "Hyper",
    "Rule",
    "backend_for",
    "leaf_update",
    "sums_of_squares",
    "update_in_place",
]
