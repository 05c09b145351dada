"""ZeRO for JAX: shard the state of an unchanged train step, and keep its numbers."""

import importlib
from typing import TYPE_CHECKING, Any

from zerojax.errors import CheckpointError, ConfigError, StepError, ZeroJaxError, ZeroJaxWarning
from zerojax.options import Disk, DynamicLossScale

if TYPE_CHECKING:
    from zerojax import schedules
    from zerojax.birth import init
    from zerojax.checkpoint import Checkpointer, load_safetensors
    from zerojax.config import Config, load_config
    from zerojax.distributed import init_distributed
    from zerojax.monitors import Monitor
    from zerojax.onebit import onebit_adam
    from zerojax.optimizers import fused_adam, fused_adamw, fused_lamb
    from zerojax.planning.comparison import plan
    from zerojax.profiler import profile
    from zerojax.state import unshard
    from zerojax.step import wrap

# Loaded on first use: commands set XLA's flags before JAX is imported, and a program that
# only trains pays for neither Orbax nor gin.
_HOMES = {
    "Checkpointer": "checkpoint",
    "Config": "config",
    "Monitor": "monitors",
    "fused_adam": "optimizers",
    "fused_adamw": "optimizers",
    "fused_lamb": "optimizers",
    "init": "birth",
    "init_distributed": "distributed",
    "load_config": "config",
    "load_safetensors": "checkpoint",
    "onebit_adam": "onebit",
    "plan": "planning.comparison",
    "profile": "profiler",
    "schedules": "schedules",
    "unshard": "state",
    "wrap": "step",
}

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "Config",
    "ConfigError",
    "Disk",
    "DynamicLossScale",
    "Monitor",
    "StepError",
    "ZeroJaxError",
    "ZeroJaxWarning",
    "fused_adam",
    "fused_adamw",
    "fused_lamb",
    "init",
    "init_distributed",
    "load_config",
    "load_safetensors",
    "onebit_adam",
    "plan",
    "profile",
    "schedules",
    "unshard",
    "wrap",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'zerojax' has no attribute {name!r}")
    module = importlib.import_module(f"zerojax.{_HOMES[name]}")
    globals()[name] = module if name == _HOMES[name] else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
