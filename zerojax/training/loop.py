"""The training loop of `zerojax train`: resume, train, evaluate, save, export."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import tqdm

import zerojax
from zerojax import models
from zerojax.config import Config, Monitors
from zerojax.errors import ConfigError
from zerojax.training import hf_config, hf_weights, hub, setup, tokens
from zerojax.training.tokenizer import Tokenizer

_ROWS_PER_DEVICE = 8  # the Trainer's default
_PRINT_EVERY = 10


def _say(text: str) -> None:
    if jax.process_index() == 0:
        tqdm.tqdm.write(text)


class Job:
    """One run: its model, data and wrapped steps. Bad input is found before any training."""

    def __init__(self, config: Config) -> None:
        self.config, self.settings = config, config.train
        settings = config.train
        needed = {"model": config.model, "data": settings.data, "output": settings.output}
        if absent := [f"--{name}" for name, value in needed.items() if not value]:
            raise ConfigError(f"Pass {' and '.join(absent)}, or set them in a gin file.")
        self.output = Path(settings.output or "").expanduser()
        self.rows = setup.batch_rows(config, jax.device_count(), _ROWS_PER_DEVICE)

        self.origin = None
        if isinstance(config.model, str):
            self.origin = hub.folder_of(config.model, weights=not settings.from_scratch)
            # LAMB scales each tensor by its own norm, so its layers must stay separate tensors.
            scan = not (config.optimizer and config.optimizer.type == "Lamb")
            self.model = setup.model_for(hf_config.read(self.origin), config, self.rows, scan=scan)
        else:
            self.model = setup.model_for(config.model, config, self.rows)
        shape = self.model.config
        self.length = setup.sequence_length(shape, config)

        folder = hub.folder_of(settings.tokenizer, False) if settings.tokenizer else self.origin
        self.tokenizer = Tokenizer.of(folder) if folder else Tokenizer()
        if self.tokenizer.size > shape.vocab_size:
            raise ConfigError(
                f"The tokenizer has {self.tokenizer.size} tokens, but the model's vocab_size is "
                f"{shape.vocab_size}. Raise that, or pass another --tokenizer."
            )
        self.data = self._tokenize(settings.data)
        self.held_out = self._tokenize(settings.eval_data) if settings.eval_data else None

    def _tokenize(self, files: Any) -> tokens.Tokens:
        return tokens.tokenize(
            files, self.settings.text_key, self.tokenizer, self.output / "tokens"
        )

    def _identity(self) -> dict[str, Any]:
        """What a resumed run must share with its checkpoint for the position to mean anything."""
        source = self.config.model
        return {
            "model": Path(source).name if isinstance(source, str) else type(source).__name__,
            "data": self.data.digest,
            "sequence length": self.length,
            "seed": self.settings.seed,
        }

    def _start(self, checkpoints: zerojax.Checkpointer) -> tuple[models.TrainState, int, int]:
        """The state, the steps taken and the rows seen: of the newest checkpoint, or fresh."""
        tx, store = self.config.make_optimizer(), setup.store(self.config)

        def make(params: Any = None) -> models.TrainState:
            return models.make_state(self.model, tx, jax.random.key(self.settings.seed), params)

        if not checkpoints.numbers():
            if (self.output / "model").exists():
                raise ConfigError(
                    f"{self.output / 'model'} exists, and this new run would replace it. "
                    "Move it, or use another --output."
                )
            weights = None if self.settings.from_scratch else self.origin
            if weights and not store:
                return zerojax.init(make, hf_weights.load(weights, self.model)), 0, 0
            state = zerojax.init(make, offload=store)
            if weights:
                state = state.replace(params=hf_weights.load(weights, self.model, state.params))
            return state, 0, 0
        # Abstract leaves are restored to the devices, where offloaded state may not fit.
        like = zerojax.init(make, offload=store) if store else jax.eval_shape(make)
        state, info = checkpoints.restore(like)
        saved = info.client_state
        if changed := [name for name, now in self._identity().items() if saved.get(name) != now]:
            raise ConfigError(
                f"{self.output} holds a run with another {' and '.join(changed)}. "
                "Resume it with its own, or start anew in another --output."
            )
        if not (self.config.batch_size or self.config.micro_batch_size):
            sized = dataclasses.replace(self.config, batch_size=saved["rows"])
            self.rows = sized.batch_sizes(jax.device_count()).train_batch_size
        _say(f"Resuming from step {info.number}.")
        return state, info.number, saved["seen"]

    def _evaluate(self, step: Any, state: models.TrainState) -> float:
        assert self.held_out
        # One micro-batch at a time, since that is what is known to fit.
        sizes = self.config.batch_sizes(jax.device_count(), self.rows)
        passes = sizes.gradient_accumulation_steps
        most = self.settings.eval_batches * passes
        batches = tokens.evaluation_batches(self.held_out, self.length, self.rows // passes, most)
        results = jax.device_get([step(state, batch) for batch in batches])
        total = sum(float(result["loss"]) * int(result["tokens"]) for result in results)
        return total / sum(int(result["tokens"]) for result in results)

    def run(self) -> bool:
        """Trains to the last step and exports. False if SIGTERM stopped it first."""
        config, settings = self.config, self.settings
        # The loop feeds the monitors itself, since it knows about tokens and evaluation.
        silent = dataclasses.replace(config, monitors=Monitors())
        step = zerojax.wrap(models.train_step, config=silent)
        evaluate = zerojax.wrap(models.eval_step, config=silent)
        folder = self.output / "checkpoints"
        with zerojax.Checkpointer(folder, train_step=step, keep=settings.keep) as checkpoints:
            state, done, seen = self._start(checkpoints)
            left, rows = max(0, settings.steps - done), self.rows
            size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(state.params))
            _say(
                f"{size / 1e6:.1f}M parameters, stage {config.stage} on {jax.device_count()} "
                f"devices in {config.precision or 'fp32'}; {left} steps of {rows} x {self.length} "
                f"tokens, from {len(self.data.ids):,} tokens of data."
            )
            batches = tokens.training_batches(
                self.data, self.length, rows, settings.seed, seen, left
            )
            hidden = jax.process_index() != 0 or None  # None: shown only on a terminal
            bar = tqdm.tqdm(total=done + left, initial=done, unit="step", disable=hidden)

            def show(number: int, values: dict[str, float]) -> None:
                if "loss" in values:
                    bar.set_postfix(loss=values["loss"], refresh=False)
                    bar.update(number - bar.n)

            every = config.monitors.print_every or (_PRINT_EVERY if bar.disable else None)
            monitors = dataclasses.replace(config.monitors, print_every=every)
            with bar, zerojax.Monitor(monitors, config.make_schedule(), show) as monitor:
                for number, batch in enumerate(batches, done + 1):
                    state, metrics = step(state, batch)
                    seen += rows
                    monitor.log(number, metrics, step.stats, rows, rows * self.length)
                    stop, last = checkpoints.preempted(), number == settings.steps
                    if stop or last or number % settings.save_every == 0:
                        position = {"seen": seen, "rows": rows, **self._identity()}
                        checkpoints.save(number, state, client_state=position)
                    if stop and not last:
                        checkpoints.wait()
                        _say(f"Stopped and saved at step {number}. Run this again to resume.")
                        return False
                    if self.held_out and (last or number % settings.eval_every == 0):
                        loss = self._evaluate(evaluate, state)
                        monitor.log(number, {"eval_loss": loss})
                        if not every or number % every:
                            _say(f"step {number}  eval_loss {loss:.4g}")
        folder = self.output / "model"
        hf_weights.export(
            folder,
            state.params,
            self.model.config,
            self.tokenizer,
            self.origin,
            settings.export_dtype,
        )
        _say(f"Exported to {folder}.")
        return True
