"""How much memory a step may plan to use on its devices."""

import os
from typing import Any

from jax.sharding import Mesh

from zerojax import hardware
from zerojax.compiler.devices import Devices
from zerojax.hardware import Hardware

# The rest is for the allocator's gaps, and for arrays outside the step such as the next batch.
SHARE = 0.95


def can_run(devices: Devices) -> bool:
    if not isinstance(devices.mesh, Mesh):
        return False
    return devices.mesh.devices.flat[0].client.runtime_type != "compile_only_runtime"


def hardware_of(devices: Devices) -> Hardware | None:
    mesh: Any = devices.mesh
    return hardware.of(mesh.devices.flat[0] if isinstance(mesh, Mesh) else mesh.abstract_device)


def of_hardware(known: Hardware) -> int:
    return int(SHARE * known.usable_share * known.memory)


def on_device(devices: Devices) -> int | None:
    """For each device of this process. None if their memory is not known."""
    if not can_run(devices):
        known = hardware_of(devices)
        return known and of_hardware(known)
    stats = [device.memory_stats() or {} for device in devices.mesh.local_devices]
    if all("bytes_limit" in each for each in stats):
        return int(SHARE * min(each["bytes_limit"] for each in stats))
    return on_host(devices) if devices.platform == "cpu" else None


def on_host(devices: Devices) -> int:
    """Each device's share of its host's memory."""
    if not can_run(devices):
        return int(SHARE * (hardware_of(devices) or hardware.named("H100")).host_memory)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(SHARE * memory / len(devices.mesh.local_devices))
