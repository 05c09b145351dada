"""Write a checkpoint's weights as a safetensors file.

Runs on one CPU without the model's code, whatever devices wrote the checkpoint, and holds one
tensor in memory at a time. Tensors are named by their paths, joined with dots.
"""

import argparse

from zerojax.options import DTYPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoints", help="a Checkpointer's folder, or one checkpoint in it")
    add("output", help="the file to write")
    add("--number", type=int, help="which checkpoint (default: the newest sound one)")
    add("--dtype", choices=DTYPES, type=str.lower, help="cast floats (default: as saved)")
    add("--subtree", metavar="NAME", help="only what is under this name, and without it")
    add("--all", action="store_true", help="the optimizer's state and the counters too")


def run(args: argparse.Namespace) -> None:
    from zerojax.checkpoint.export import export

    source, count = export(
        args.checkpoints,
        args.output,
        number=args.number,
        dtype=args.dtype,
        subtree=args.subtree,
        everything=args.all,
    )
    print(f"Wrote {count} tensors of {source} to {args.output}")
