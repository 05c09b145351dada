"""Runs the GPU tests and benchmarks, one after another, within ten minutes. Writes one JSON file.

A part that fails or runs out of time is recorded as such, and the others go on.
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time

ROOT = pathlib.Path(__file__).resolve().parent.parent
RESULT = "{result}"  # where a part writes its JSON; without it, the part prints JSON lines
PARTS = {
    "tests": ["-m", "pytest", "-q", "-m", "gpu", "-n", "6"],
    "bench": ["-m", "zerojax.bench", "gpt2_small", "stage2", "--json"],
    "options": ["benchmarks/options.py", "--json", RESULT],
    "kernels": ["benchmarks/kernels.py", "--json", RESULT],
    "offload": ["benchmarks/offload.py", "--only", "host", "--json", RESULT],
}


def run(arguments, seconds):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"ZEROJAX_TEST_GPU": "1", "PYTHONPATH": paths}
    if "pytest" in arguments:  # its workers share the GPU
        settings["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        result = pathlib.Path(folder, "result.json")
        command = [sys.executable, *(str(result) if a == RESULT else a for a in arguments)]
        try:
            done = subprocess.run(
                command,
                cwd=ROOT,
                env=os.environ | settings,
                capture_output=True,
                text=True,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return {"ok": False, "output": "Ran out of time."}
        if done.returncode:
            return {"ok": False, "output": (done.stdout + done.stderr)[-4000:]}
        lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
        figures = json.loads(result.read_text()) if result.exists() else lines
        return {"ok": True, "output": done.stdout[-4000:], "figures": figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=pathlib.Path, default=pathlib.Path("gpu-results.json"))
    parser.add_argument("--only", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=590)
    args = parser.parse_args()
    deadline, results = time.monotonic() + args.seconds, {}
    if not run(["-c", "import jax; jax.devices('gpu')"], args.seconds)["ok"]:
        sys.exit("JAX sees no GPU here. Install zerojax's `cuda` extra on a machine that has one.")
    for name in args.only:
        start = time.monotonic()
        results[name] = run(PARTS[name], max(deadline - start, 0.1))
        results[name]["seconds"] = round(time.monotonic() - start, 1)
        print(f"== {name}: {results[name]['seconds']} s\n{results[name]['output']}", flush=True)
        args.json.write_text(json.dumps(results, indent=1))
    sys.exit(not all(result["ok"] for result in results.values()))


if __name__ == "__main__":
    main()
