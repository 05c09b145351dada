"""Times what surrounds the step in a job: configs, monitors, the profiler's count and the data.

python benchmarks/jobs.py [--tokenizer openai-community/gpt2]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import optax

import zerojax
from zerojax import models, profiler
from zerojax.training import hub, tokens
from zerojax.training.tokenizer import Tokenizer


def timed(fn, *args):
    start = time.perf_counter()
    result = fn(*args)
    return time.perf_counter() - start, result


def monitors(folder, layers, width):
    """The time of a step that feeds CSV and TensorBoard, over that of one that does not."""
    model = models.GPT(models.GPTConfig(256, 64, layers, width, 4))
    batch = models.make_batch(np.zeros((4 * jax.device_count(), 65), np.int32))
    lines = [f"Monitors.csv={folder}/metrics.csv", f"Monitors.tensorboard={folder}/events"]
    runs = []
    for extra in ([], lines):
        config = zerojax.load_config("gpt2_tiny", "clip", gin_params=extra)
        state = zerojax.init(models.make_state, model, config.make_optimizer(), jax.random.key(0))
        runs.append([zerojax.wrap(models.train_step, config=config), state])

    def steps(run):
        for _ in range(20):
            run[1], _ = run[0](run[1], batch)
        jax.block_until_ready(run[1])

    rounds = [[timed(steps, run)[0] for run in runs] for _ in range(10)][1:]
    plain = statistics.median(pair[0] for pair in rounds) / 20
    ratio = statistics.median(watched / alone for alone, watched in rounds)
    print(f"monitors on a step of {plain * 1e3:.1f} ms: {ratio:.2f}x")


def counting(layers):
    model = models.GPT(models.GPTConfig(50257, 1024, layers, 768, 12))
    state = jax.eval_shape(lambda: models.make_state(model, optax.adam(1.0), jax.random.key(0)))
    batch = models.make_batch(np.zeros((jax.device_count(), 1025), np.int32))
    traced = timed(jax.make_jaxpr(lambda *args: models.train_step(*args)), state, batch)[0]
    counted = timed(profiler.count, zerojax.wrap(models.train_step), state, batch)[0]
    print(f"FLOP count at {layers} layers: {counted:.1f} s, {counted / traced:.1f}x one trace")


def data(folder, tokenizer, megabytes):
    parts = "\n\n".join(topics.values()).split("\n\n")
    texts = {
        "txt": "\n\n".join(parts),
        "jsonl": "".join(json.dumps({"text": p}) + "\n" for p in parts),
    }
    for suffix, text in texts.items():
        path = folder / f"{megabytes}.{suffix}"
        path.write_text(text * (megabytes * 10**6 // len(text)), encoding="utf-8")
        seconds, found = timed(tokens.tokenize, [path], "text", tokenizer, folder)
        size = path.stat().st_size / 1e6
        print(f"tokenizing {size:.0f} MB of {suffix}: {size / seconds:.1f} MB/s")
    batches = tokens.training_batches(found, 1024, 64, 0, 0, 101)
    next(batches)
    print(f"batches of 64 x 1024: {100 * 64 * 1024 / timed(list, batches)[0] / 1e6:.0f}M tokens/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", help="a Hugging Face name or a folder (default: bytes)")
    name = parser.parse_args().tokenizer
    tokenizer = Tokenizer.of(hub.folder_of(name, weights=False)) if name else Tokenizer()
    path = Path(__file__).parent.parent / "examples/ds_config.json"
    print(f"load_config: {min(timed(zerojax.load_config, path)[0] for _ in range(5)) * 1e3:.1f} ms")
    with tempfile.TemporaryDirectory() as folder:
        for megabytes in (2, 100):
            data(Path(folder), tokenizer, megabytes)
        for layers, width in ((1, 32), (4, 128)):
            monitors(folder, layers, width)
    for layers in (12, 120):
        counting(layers)


if __name__ == "__main__":
    main()
