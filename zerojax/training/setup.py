"""What the train and bench commands both work out from a config."""

import dataclasses
from typing import Any

import jax

from zerojax.config import Config, auto
from zerojax.config.recipes import Optimizer
from zerojax.errors import ConfigError
from zerojax.models import GPT, GPTConfig, Llama, LlamaConfig


def completed(config: Config, steps: int, **given: Any) -> Config:
    """`config`, with the Trainer's defaults for "auto" values and for a missing optimizer."""
    values = auto.TRAINER_DEFAULTS | {"total_num_steps": steps} | given
    if config.optimizer is None:
        config = dataclasses.replace(config, optimizer=Optimizer("AdamW", {"lr": values["lr"]}))
    return config.fill(**values)


def model_for(
    shape: GPTConfig | LlamaConfig, config: Config, rows: int, **changes: Any
) -> GPT | Llama:
    """The model, with the fastest attention that suits batches of `rows`."""
    if shape.model_axis:
        raise ConfigError("model_axis needs a mesh of your own. Use wrap(mesh=...) from Python.")
    half = shape.half_precision or config.precision is not None
    if jax.default_backend() == "tpu" and half and shape.attention == "auto":
        whole = config.batch_sizes(jax.device_count(), rows).gradient_accumulation_steps == 1
        if whole and sequence_length(shape, config) % 128 == 0:
            changes["attention"] = "splash"
    shape = dataclasses.replace(shape, half_precision=half, **changes)
    return GPT(shape) if isinstance(shape, GPTConfig) else Llama(shape)


def batch_rows(config: Config, devices: int, per_device: int) -> int:
    """The rows of one update: the config's, or else micro-batches of `per_device` rows."""
    if not (config.batch_size or config.micro_batch_size):
        config = dataclasses.replace(config, micro_batch_size=per_device)
    return config.batch_sizes(devices).train_batch_size


def sequence_length(shape: GPTConfig | LlamaConfig, config: Config) -> int:
    length = config.train.sequence_length or min(shape.context, 1024)
    if length > shape.context:
        raise ConfigError(f"A sequence of {length} is over the model's context of {shape.context}.")
    return length


def store(config: Config) -> Any:
    """Where state is created if any is offloaded: the place with the most room."""
    places = [place for place in (config.offload_optimizer, config.offload_params) if place]
    return next((place for place in places if place != "host"), "host") if places else None
