"""A Flax Linen classifier with a TrainState, configured by a DeepSpeed file.

Run it with `python examples/linen.py`; `JAX_NUM_CPU_DEVICES=4` simulates four devices.
"""

from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import zerojax


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.Dense(256)(x))
        return nn.Dense(10)(x)


def train_step(state, x, labels):
    def loss_fn(params):
        logits = state.apply_fn({"params": params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def main(steps=60):
    config = zerojax.load_config(
        Path(__file__).with_name("ds_config.json"), lr=3e-3, total_num_steps=steps
    )
    model, tx = Classifier(), config.make_optimizer()

    def make_state(key):
        params = model.init(key, np.zeros((1, 32)))["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    state = zerojax.init(make_state, jax.random.key(0))
    step = zerojax.wrap(train_step, config=config)
    random, losses = np.random.default_rng(0), []
    for _ in range(steps):
        x = random.normal(size=(32 * jax.device_count(), 32))
        labels = x[:, :10].argmax(axis=1)
        state, loss = step(state, x, labels)
        losses.append(loss)
    print(step.report(state, x, labels))
    return losses


if __name__ == "__main__":
    main()
