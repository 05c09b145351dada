"""A Flax NNX model with dropout, changed in place, at stage 2 with accumulation.

Run it with `python examples/nnx_dropout.py`; `JAX_NUM_CPU_DEVICES=4` simulates four devices.
"""

import jax
import numpy as np
import optax
from flax import nnx

import zerojax


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(32, 1024, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.out = nnx.Linear(1024, 10, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(nnx.relu(self.hidden(x))))


def make_state():
    model = Classifier(nnx.Rngs(0))
    return model, nnx.Optimizer(model, zerojax.fused_adamw(3e-3), wrt=nnx.Param)


@zerojax.wrap(stage=2, microbatches=2, clip_norm=1.0)
def train_step(model, optimizer, x, labels):
    def loss_fn(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


def main(steps=60):
    model, optimizer = zerojax.init(make_state)
    random, losses = np.random.default_rng(0), []
    for _ in range(steps):
        x = random.normal(size=(32 * jax.device_count(), 32))
        losses.append(train_step(model, optimizer, x, x[:, :10].argmax(axis=1)))
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
