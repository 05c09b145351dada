"""Meshes: the default one, and GPUs to compile for on a machine that has none."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from zerojax.errors import ConfigError

DATA_AXIS = "data"

_H100 = """gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  clock_rate_ghz: 1.7 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
  device_memory_size: 85899345920
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES } }
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def data_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """`devices`, by default all of them, on one data axis."""
    return Mesh(np.array(jax.devices() if devices is None else devices), (DATA_AXIS,))


def h100_mesh(count: int) -> Mesh:
    """A mesh of `count` H100s, eight to a host, that programs compile for but cannot run on."""
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=_H100, topology=f"{-(-count // 8)}x1x{min(count, 8)}"
        )
    except (RuntimeError, NotImplementedError) as error:
        raise ConfigError(
            "Compiling for H100s needs JAX's CUDA plugin. Install zerojax's `compile` extra."
        ) from error
    return data_mesh(topology.devices[:count])
