"""LoRA at stage 3: the frozen base is sharded too, and only the adapters have optimizer state.

Run it with `python examples/lora.py`; `JAX_NUM_CPU_DEVICES=4` simulates four devices. The base is a
small random Llama. `zerojax.load_safetensors` reads real weights straight into shards.
"""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

import zerojax
from zerojax import models

RANK = 8


def make_adapters(base):
    """Two thin matrices for each kernel. Their product starts at zero."""
    adapters = {}
    for i, (path, leaf) in enumerate(traverse_util.flatten_dict(base, sep="/").items()):
        if path.endswith("kernel"):
            rows, columns = leaf.shape
            down = jax.random.normal(jax.random.key(i), (rows, RANK)) / rows**0.5
            adapters[path] = {"down": down, "up": jnp.zeros((RANK, columns))}
    return adapters


def merged(base, adapters):
    flat = traverse_util.flatten_dict(base, sep="/")
    flat |= {path: flat[path] + pair["down"] @ pair["up"] for path, pair in adapters.items()}
    return traverse_util.unflatten_dict(flat, sep="/")


def main(steps=30):
    model = models.Llama(
        models.LlamaConfig(vocab_size=256, context=32, layers=2, width=128, heads=4)
    )
    base = zerojax.init(model.init, jax.random.key(0), np.zeros((1, 1), np.int32))["params"]
    tx = zerojax.fused_adamw(3e-3)

    @zerojax.wrap(stage=3)
    def train_step(adapters, opt_state, base, batch):
        def loss_fn(adapters):
            logits = model.apply({"params": merged(base, adapters)}, batch["inputs"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

        loss, grads = jax.value_and_grad(loss_fn)(adapters)
        updates, opt_state = tx.update(grads, opt_state, adapters)
        return optax.apply_updates(adapters, updates), opt_state, loss

    adapters = zerojax.init(make_adapters, base)
    opt_state = zerojax.init(tx.init, adapters)
    text = np.frombuffer(topics["specialnames"].encode(), np.uint8).astype(np.int32)
    rows = text[: len(text) // 33 * 33].reshape(-1, 33)
    random, losses = np.random.default_rng(0), []
    for _ in range(steps):
        batch = models.make_batch(random.choice(rows, 2 * jax.device_count()))
        adapters, opt_state, loss = train_step(adapters, opt_state, base, batch)
        losses.append(loss)
    print(train_step.report(adapters, opt_state, base, batch))
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
