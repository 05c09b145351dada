"""The options that a step is compiled with, so that nobody has to set XLA_FLAGS."""

from typing import Any

from zerojax.compiler.devices import Devices
from zerojax.compiler.passes.gather import BUCKET_BYTES
from zerojax.options import Options


def compiler_options(devices: Devices, given: Options, offloads: bool = False) -> dict[str, Any]:
    """Other backends refuse the GPU's options, and TPUs overlap collectives by default."""
    if devices.platform == "cpu":
        return {
            # The CPU backend drops barriers, and its usual order would fetch all weights first.
            "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
            # Or it copies each weight and moment before an update that may be skipped.
            "xla_cpu_copy_insertion_use_region_analysis": True,
        }
    if devices.platform != "gpu" or (devices.mesh.size == 1 and not offloads):
        return {}
    options: dict[str, Any] = {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        "xla_gpu_enable_highest_priority_async_stream": True,
    }
    if offloads:
        # It counts temporaries on the host as the device's, and takes minutes to save nothing.
        options["xla_disable_hlo_passes"] = "rematerialization"
    else:  # offload relies on the usual order to bound its memory
        # By default one collective is in flight, and starts as late as a cost model allows: a
        # reduction then finds the products taken by a gather. Our barriers bound an early start.
        options["xla_gpu_experimental_parallel_collective_overlap_limit"] = 16
        options["xla_gpu_experimental_collective_start_as_early_as_possible"] = True
    # Merged any further, the first layer would wait for the weights of the last. XLA counts the
    # bytes of results, which for a reduce-scatter are shards.
    for name, parts in (("all_gather", 1), ("all_reduce", 1), ("reduce_scatter", devices.shards)):
        options[f"xla_gpu_{name}_combine_threshold_bytes"] = BUCKET_BYTES // parts
    return options
