"""Command-line arguments that several commands share. Importing this does not import JAX."""

import argparse


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of 1 or more")
    return int(text)


def add_gin_params(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gin_param",
        "--gin-param",
        action="append",
        default=[],
        metavar="LINE",
        help="a line of gin that overrides the files, such as wrap.stage=3; may be repeated",
    )
