"""What hybrid sharding and tensor parallelism cost and save.

By default it compiles a 7.5B GPT for 64 H100s, with no hardware, in several layouts. With `--time`
it runs a small GPT on four devices, beside `jax.jit` given the same shardings by hand.
"""

import argparse
import statistics
import time

import flax.linen as nn
import jax
import numpy as np
import optax

import zerojax
from zerojax import topology
from zerojax.models import GPT, GPTConfig, make_batch, make_state, train_step

LAYOUTS = ((1, None), (1, 8), (1, 16), (8, None), (2, 4))  # (tensor-parallel degree, shard_group)


def compiled():
    ids = jax.ShapeDtypeStruct((256, 1024), "int32")
    print("GB a device: stage 3, bf16, remat, 256 x 1024 tokens in 4 micro-batches")
    print(f"{'degree':>6}{'shard_group':>13}{'peak':>8}{'sent':>8}{'between hosts':>15}")
    for degree, group in LAYOUTS:
        axis = topology.MODEL_AXIS if degree > 1 else None
        model = GPT(GPTConfig(50304, 1024, 36, 4096, 32, scan=True, model_axis=axis))
        state = jax.eval_shape(
            lambda model=model: make_state(model, optax.adamw(1e-4), jax.random.key(0))
        )
        mesh = topology.tensor_mesh(degree, topology.h100_mesh(64).devices)
        options = {"stage": 3, "precision": "bf16", "remat": "layers", "microbatches": 4}
        step = zerojax.wrap(train_step, mesh=mesh, shard_group=group, **options)
        found = step.report(state, {"inputs": ids, "targets": ids})
        peak, sent, far = (
            n / 1e9 for n in (found.peak_bytes, found.wire_bytes, found.between_nodes_bytes)
        )
        print(f"{degree:6}{group or '-':>13}{peak:8.1f}{sent:8.1f}{far:15.1f}", flush=True)


def timed(width, repeats):
    mesh = topology.tensor_mesh(2, jax.devices()[:4])
    model = GPT(GPTConfig(4096, 128, 4, width, 8, scan=True, model_axis=topology.MODEL_AXIS))
    tx = optax.adamw(1e-4)
    tokens = np.random.default_rng(0).integers(4096, size=(8, 129), dtype=np.int32)
    batch = jax.device_put(make_batch(tokens), jax.NamedSharding(mesh, jax.P("data")))

    def make():
        return make_state(model, tx, jax.random.key(0))

    homes = nn.get_sharding(jax.eval_shape(make), mesh)
    by_hand = jax.jit(train_step, out_shardings=(homes, None), donate_argnums=0)
    runs = {"jax.jit": [by_hand, jax.jit(make, out_shardings=homes)()]}
    for stage in range(4):
        step = zerojax.wrap(train_step, mesh=mesh, stage=stage)
        runs[f"stage {stage}"] = [step, zerojax.init(make, mesh=mesh)]
    seconds = {name: [] for name in runs}
    for _ in range(2 + repeats):  # in turns, so that a busy machine slows all alike
        for name, run in runs.items():
            start = time.perf_counter()
            run[1], _ = jax.block_until_ready(run[0](run[1], batch))
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times[2:]) for name, times in seconds.items()}
    ratios = (f"{name} {t / medians['jax.jit']:.2f}x" for name, t in medians.items())
    print(f"width {width}, {1e3 * medians['jax.jit']:.0f} ms:", ", ".join(ratios), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", type=int, nargs="+", metavar="WIDTH", help="of the models to run")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    for width in args.time or ():
        timed(width, args.repeats)
    if not args.time:
        compiled()


if __name__ == "__main__":
    main()
