"""How close offloading comes to the speed of the disk, and of a GPU's link to the host.

    python benchmarks/offload.py [--only disk|host] [--folder DIR] [--json FILE] [--tiny]

The model is a stack of square matrices on a batch of eight rows, so that a step is nearly all
update. `host` is the default on a GPU. A share is the time that the step's bytes would take at the
measured bandwidth, over the time of the step.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.compute_on import compute_on

import zerojax
from zerojax.disk.tune import measure
from zerojax.topology import data_mesh

TX = optax.adamw(1e-4)


def make_state(layers, width, scanned):
    def matrices(*shape):
        return jnp.broadcast_to(jnp.eye(width) / 2, (*shape, width, width))

    params = matrices(layers) if scanned else [matrices() for _ in range(layers)]
    return params, TX.init(params)


def loss_of(params, x):
    if isinstance(params, list):
        for w in params:
            x = x + jnp.tanh(x @ w)
    else:
        x, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, params)
    return jnp.mean(x**2)


def update(grads, params, opt_state):
    updates, opt_state = TX.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def train_step(state, x):
    loss, grads = jax.value_and_grad(loss_of)(state[0], x)
    return update(grads, *state), loss


def seconds(advance, state, repeats=5):
    """The median time of `state = advance(state)`, after two calls that are not counted."""
    times = []
    for _ in range(repeats + 2):
        start = time.perf_counter()
        state = jax.block_until_ready(advance(state))
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def time_step(layers, width, scanned, fn=train_step, **options):
    mesh, x = data_mesh(jax.local_devices()[:1]), np.ones((8, width), np.float32)
    store = options.get("offload_optimizer")
    state = zerojax.init(make_state, layers, width, scanned, mesh=mesh, offload=store)
    step = zerojax.wrap(fn, mesh=mesh, **options)
    return seconds(lambda state: step(state, x)[0], state), step.report(state, x)


def update_only(state, x):
    """Every gradient is one number, so that nothing but the update takes time."""
    grads = jax.grad(lambda params: x.mean() * params.sum())(state[0])
    return update(grads, *state), None


def disk(folder, layers=64, width=1024):
    store = zerojax.Disk(folder)
    speed = measure(store, 512 << 20, 2)
    yield {"disk read GB/s": speed.read / 1e9, "disk write GB/s": speed.write / 1e9}
    taken, report = time_step(layers, width, True, update_only, offload_optimizer=store)
    size = sum(report.disk_bytes.values())
    yield {
        "state GB": size / 1e9,
        "update s": taken,
        "share of the disk": size / speed.update / taken,
    }
    yield {"update s, in memory": time_step(layers, width, True, update_only)[0]}


def placement(kind):
    return jax.sharding.make_single_device_sharding(jax.local_devices()[0], memory_kind=kind)


def link(size):
    """Bytes per second to the device, and from it."""
    there = jax.device_put(jnp.ones(size // 4), placement("device"))
    here = jax.device_put(there, placement("pinned_host"))
    moves = (here, placement("device")), (there, placement("pinned_host"))
    return [size / seconds(lambda _, move=move: jax.device_put(*move), None) for move in moves]


def update_on_host(layers, width):
    """The seconds of an update that XLA computes on the host, as DeepSpeed's CPU Adam does."""
    space = jax.memory.Space.Host

    def widened(grads, *state):
        return update([x.astype(jnp.float32) for x in grads], *state)

    def step(state, grads):
        on_host = compute_on(widened, compute_type="device_host", out_memory_spaces=space)
        return on_host(jax.device_put(grads, space), *state)

    state = jax.device_put(make_state(layers, width, False), placement("pinned_host"))
    grads = [jnp.ones((width, width), jnp.bfloat16) for _ in range(layers)]
    jitted = jax.jit(step, donate_argnums=0, out_shardings=placement("pinned_host"))
    return seconds(lambda state: jitted(state, grads), state, repeats=2)


def host(layers=16, width=4096):
    to_device, to_host = link(4 * layers * width**2)
    yield {"link to the device GB/s": to_device / 1e9, "link to the host GB/s": to_host / 1e9}
    count = layers * width**2
    # In come the masters for the bf16 copy, then masters and moments. Those three go out again.
    one_way_at_a_time = 16 * count / to_device + 12 * count / to_host
    both = {"offload_optimizer": "host", "offload_params": "host", "stage": 3}
    for name, scanned in (("unrolled", False), ("scanned", True)):
        taken, report = time_step(
            layers, width, scanned, precision="bf16", offload_optimizer="host"
        )
        yield {
            f"{name}: step s": taken,
            f"{name}: share of the link, one way at a time": one_way_at_a_time / taken,
            f"{name}: share of the link, both ways at once": 16 * count / to_device / taken,
            f"{name}: device GB": report.peak_bytes / 1e9,
        }
    taken, report = time_step(layers, width, True, precision="bf16", **both)
    yield {
        "with offload_params: step s": taken,
        "with offload_params: device GB": report.peak_bytes / 1e9,
    }
    taken, report = time_step(layers, width, True, precision="bf16")
    yield {"without offload: step s": taken, "without offload: device GB": report.peak_bytes / 1e9}
    yield {"the update alone, computed on the host: s": update_on_host(layers, width)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=["disk", "host"])
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="on the disk to measure")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--tiny", action="store_true", help="rehearse on any device")
    args = parser.parse_args()
    sizes = {"layers": 2, "width": 256} if args.tiny else {}
    kind = args.only or ("host" if jax.default_backend() == "gpu" else "disk")
    if kind == "host" and jax.default_backend() == "cpu" and not args.tiny:
        parser.error("--only host needs an accelerator: a CPU has no link to measure")
    results = {"device": jax.local_devices()[0].device_kind}
    for part in host(**sizes) if kind == "host" else disk(args.folder, **sizes):
        for name, value in part.items():
            print(f"{name:55}{value:10.3f}", flush=True)
        results |= part
        if args.json:
            args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
