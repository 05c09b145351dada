"""The vendors' figures for dense bf16 arithmetic, which MFU is measured against."""

import re
from typing import Any

# TFLOP/s of one JAX device. The first pattern found in the device's kind counts.
_PEAKS = (
    (r"H[12]00.*NVL", 835),
    (r"H[18]00.*PCIe", 756),
    (r"H100|H200|H800", 989),
    (r"GB200", 2500),
    (r"B200", 2250),
    (r"A100|A800", 312),
    (r"L40S", 362),
    (r"\bL4\b", 121),
    (r"TPU v4", 275),
    (r"TPU v5 ?(lite|e)", 197),
    (r"TPU v5", 459),
    (r"TPU v6", 918),
)


def peak_flops(device: Any) -> float | None:
    """FLOP/s of `device` at its best, or None if that is not known."""
    kind = device.device_kind
    found = (peak * 1e12 for pattern, peak in _PEAKS if re.search(pattern, kind))
    return None if "MIG" in kind else next(found, None)
