"""The measurements of `zerojax bench`: the same model, weights and batches at each stage."""

import dataclasses
import functools
import itertools
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tqdm

import zerojax
from zerojax import models, profiler
from zerojax.config import Config
from zerojax.errors import ConfigError
from zerojax.training import hf_config, hub, setup, text

_MAX_TEXT = 2**26  # bytes; a benchmark samples far fewer


def _text(path: str | None, key: str) -> bytes:
    if path is None:
        from pydoc_data.topics import topics

        return "\n\n".join(topics.values()).encode()
    found = bytearray()
    for piece in text.pieces(Path(path), key):
        found += piece.text.encode() + b"\n" * piece.last
        if len(found) >= _MAX_TEXT:
            break
    return bytes(found)


class Benchmark:
    """Trains on the bytes of a text, so that no tokenizer is needed."""

    def __init__(self, config: Config, data: str | None = None) -> None:
        self.settings = settings = config.bench
        self.config = config = setup.completed(config, settings.warmup + settings.steps)
        every = range(1 if config.offload_optimizer else 0, 4)
        stages = settings.stages or ([config.stage] if "stage" in config.options else every)
        # Made now, so that a stage that does not suit the options is refused before any has run.
        self.stages = {
            stage: dataclasses.replace(config, options={**config.options, "stage": stage})
            for stage in stages
        }
        shape = config.model
        if shape is None:
            raise ConfigError("Config.model is None. Set it to @GPTConfig(), or leave it out.")
        if isinstance(shape, str):
            shape = hf_config.read(hub.folder_of(shape, weights=False))
        self.length = setup.sequence_length(shape, config)
        self.rows = setup.batch_rows(config, jax.device_count(), settings.rows_per_device)
        self.model = setup.model_for(shape, config, self.rows)
        self.ids = np.frombuffer(_text(data, config.train.text_key), np.uint8)
        if len(self.ids) <= self.length:
            raise ConfigError(
                f"{data} has {len(self.ids)} bytes of text, and one row needs {self.length + 1}."
            )
        if self.ids.max() >= shape.vocab_size:
            raise ConfigError(f"vocab_size={shape.vocab_size} cannot hold bytes. Use 256 or more.")

    def _make_state(self, model: models.GPT | models.Llama) -> models.TrainState:
        key = jax.random.key(self.settings.seed)
        return models.make_state(model, self.config.make_optimizer(), key)

    @functools.cached_property
    def counts(self) -> profiler.Module:
        """Parameters and FLOPs, from the scanned form of the model, which traces in a second."""
        changes = {"scan": True, "attention": "xla"}
        model = self.model.clone(config=dataclasses.replace(self.model.config, **changes))
        state = jax.eval_shape(lambda: self._make_state(model))
        return profiler.count(zerojax.wrap(models.train_step), state, next(self._batches())).whole

    def describe(self) -> str:
        shape, device = self.model.config, jax.devices()[0]
        defaults = Config()
        changed = [
            f"{name}={value!r}"
            for name, value in self.config.wrap_keywords().items()
            if name != "stage" and value != getattr(defaults, name)
        ]
        return (
            f"{type(self.model).__name__} with {self.counts.parameters / 1e6:,.1f}M parameters "
            f"({shape.layers} layers of width {shape.width}) on {jax.device_count()} x "
            f"{device.device_kind}{', simulated' * (device.platform == 'cpu')}\n"
            f"{self.settings.warmup} + {self.settings.steps} steps of {self.rows} x {self.length} "
            f"tokens, {', '.join(changed) or 'fp32'}"
        )

    def _batches(self) -> Any:
        random = np.random.default_rng(self.settings.seed)
        windows = np.lib.stride_tricks.sliding_window_view(self.ids, self.length + 1)
        while True:
            starts = random.integers(len(windows), size=self.rows)
            own = np.split(starts, jax.process_count())[jax.process_index()]
            yield models.make_batch(windows[own].astype(np.int32))

    def run(self, stage: int) -> dict[str, Any]:
        """The figures of one stage, or an "error" if it does not fit in memory."""
        try:
            return self._measure(stage)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error) or jax.process_count() > 1:
                raise
            return {"stage": stage, "error": "out of memory: try remat, accumulate or offload"}

    def _measure(self, stage: int) -> dict[str, Any]:
        settings, config = self.settings, self.stages[stage]
        total = settings.warmup + settings.steps
        hidden = jax.process_index() != 0 or None  # None: shown only on a terminal
        with tqdm.tqdm(desc=f"stage {stage}", total=total, disable=hidden, leave=False) as bar:
            state = jax.block_until_ready(
                zerojax.init(lambda: self._make_state(self.model), offload=setup.store(config))
            )
            step = zerojax.wrap(models.train_step, config=config)
            batches, losses = self._batches(), []

            def timed(count: int) -> float:
                nonlocal state
                start = time.perf_counter()
                for batch in itertools.islice(batches, count):
                    state, metrics = step(state, batch)
                    # Waiting for the step before keeps the bar true and the device busy.
                    jax.block_until_ready(losses[-1:])
                    losses.append(metrics["loss"])
                    bar.update()
                jax.block_until_ready((state, losses[-1:]))
                return time.perf_counter() - start

            first = timed(1)
            timed(settings.warmup - 1)
            seconds = timed(settings.steps) / settings.steps
            report = step.report(state, next(batches)).to_dict()
        device, devices = jax.devices()[0], jax.device_count()
        achieved = self.counts.model / seconds / devices
        peak = settings.peak_tflops * 1e12 if settings.peak_tflops else profiler.peak_flops(device)
        held = report["bytes_per_device"]
        return {
            "stage": stage,
            "tokens_per_s": self.rows * self.length / seconds,
            "step_time_s": seconds,
            "tflops_per_device": achieved / 1e12,
            "mfu": peak and achieved / peak,
            "compile_s": max(0.0, first - seconds),
            "first_loss": float(losses[0]),
            "last_loss": float(losses[-1]),
            "skipped_steps": int(step.stats.skipped_steps),
            "state_bytes": sum(size for role, size in held.items() if role != "batch"),
            **{key: report[key] for key in _REPORTED},
            "parameters": self.counts.parameters,
            "rows": self.rows,
            "sequence_length": self.length,
            "steps": settings.steps,
            "devices": devices,
            "device_kind": device.device_kind,
            "options": config.wrap_keywords(),
        }


_REPORTED = (
    "bytes_per_device",
    "host_bytes",
    "disk_bytes",
    "temporary_bytes",
    "peak_bytes",
    "collectives",
    "optimizer_kernel",
)
