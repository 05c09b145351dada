"""The options that a step is compiled with, so that nobody has to set XLA_FLAGS."""

from typing import Any

from zerojax.compiler.layout import Devices
from zerojax.compiler.passes.gather import BUCKET_BYTES


def compiler_options(devices: Devices, offloads: bool = False) -> dict[str, Any]:
    """Other backends refuse the GPU's options, and TPUs overlap collectives by default."""
    if devices.platform == "cpu" and offloads:
        # The CPU backend drops barriers, and its usual order would load all the pieces first.
        return {"xla_cpu_enable_concurrency_optimized_scheduler": False}
    if devices.platform != "gpu" or (devices.mesh.size == 1 and not offloads):
        return {}
    options: dict[str, Any] = {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        "xla_gpu_enable_highest_priority_async_stream": True,
    }
    if offloads:
        # It counts temporaries on the host as the device's, and takes minutes to save nothing.
        options["xla_disable_hlo_passes"] = "rematerialization"
    for collective in ("all_gather", "reduce_scatter", "all_reduce"):
        # Merged any further, the first layer would wait for the weights of the last.
        options[f"xla_gpu_{collective}_combine_threshold_bytes"] = BUCKET_BYTES
    return options
