"""`python -m zerojax.bench`: the same as `zerojax bench`."""

import sys

from zerojax.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
