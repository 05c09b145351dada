"""The timing loop that both sides of the kernel benchmark use."""

import math
import time


def wall_ms(run, seconds=0.06):
    """Milliseconds a call, in a loop of about `seconds`. `run(n)` makes n calls and waits."""
    start = time.perf_counter()
    run(1)
    calls = min(50, math.ceil(seconds / (time.perf_counter() - start)) + 3)
    start = time.perf_counter()
    run(calls)
    return (time.perf_counter() - start) / calls * 1e3
