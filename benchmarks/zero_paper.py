"""Compiles a 7.5B GPT for 64 H100s, with no hardware, beside the ZeRO paper's memory a device.

The paper's figures leave activations out, so the batch is one short row a device. The allowance is
its figure plus 5%, plus the weights and gradients of three layers in bf16.
"""

import argparse
import json
import pathlib

import jax

import zerojax
from zerojax.models import GPT, GPTConfig, make_state, train_step
from zerojax.topology import h100_mesh

PAPER_GB = (120, 31.4, 16.6, 1.9)  # Rajbhandari et al., "ZeRO", 2020, figure 1
DEVICES, LAYERS, WIDTH, TOKENS = 64, 36, 4096, 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=pathlib.Path)
    parser.add_argument("--stages", type=int, nargs="*", default=range(4))
    parser.add_argument("--unrolled", action="store_true", help="slower to compile")
    args = parser.parse_args()
    model = GPT(GPTConfig(50304, 2048, LAYERS, WIDTH, 32, scan=not args.unrolled))
    state = jax.eval_shape(lambda: make_state(model, zerojax.fused_adamw(1e-4), jax.random.key(0)))
    ids = jax.ShapeDtypeStruct((DEVICES, TOKENS), "int32")
    count = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    three_layers = 3 * 12 * WIDTH**2 * (2 + 2) / 1e9
    print(f"{count / 1e9:.2f}B parameters, GB a device")
    print(f"{'stage':>5}{'paper':>8}{'allowed':>9}{'peak':>8}")
    rows = []
    for stage in args.stages:
        step = zerojax.wrap(train_step, mesh=h100_mesh(DEVICES), stage=stage, precision="bf16")
        peak = step.report(state, {"inputs": ids, "targets": ids}).peak_bytes / 1e9
        allowed = 1.05 * PAPER_GB[stage] + three_layers
        print(f"{stage:5}{PAPER_GB[stage]:8.1f}{allowed:9.1f}{peak:8.1f}", flush=True)
        rows.append(
            {"stage": stage, "paper_gb": PAPER_GB[stage], "allowed_gb": allowed, "peak_gb": peak}
        )
    if args.json:
        args.json.write_text(json.dumps({"parameters": count, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
