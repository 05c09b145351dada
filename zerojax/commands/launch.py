"""Run a training program as several processes, on this host or on several.

The program is a script (train.py), a module (-m package.train) or any command, followed by its
arguments. It calls zerojax.init_distributed() first. If one process fails, all stop. SIGTERM is
passed on to all, so that they can save.
"""

import argparse
import contextlib
import os
import queue
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from zerojax import cluster
from zerojax.errors import ConfigError

# How long the others get to stop by themselves, and to say why, after one has failed.
_GRACE_SECONDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--processes", type=int, default=1, help="processes on this host (default: 1)")
    add("--cpu-devices", type=int, metavar="N", help="run on N simulated CPU devices per process")
    add("--hosts", type=int, default=1, help="hosts that run this command (default: 1)")
    add("--host-index", type=int, help="which of them this is, from 0")
    add("--coordinator", metavar="HOST:PORT", help="an address of host 0 that all can reach")
    add("-m", dest="module", action="store_true", help="the program is a Python module")
    add("program", nargs=argparse.REMAINDER, help="the program and its arguments")


def run(args: argparse.Namespace) -> int:
    for name in ("processes", "cpu_devices", "hosts"):
        if (value := getattr(args, name)) is not None and value < 1:
            raise ConfigError(f"--{name.replace('_', '-')} is {value}. Use 1 or more.")
    if args.hosts > 1 and (args.coordinator is None or args.host_index is None):
        raise ConfigError("--hosts needs --coordinator HOST:PORT, and --host-index on each host.")
    host = args.host_index or 0
    if not 0 <= host < args.hosts:
        raise ConfigError(f"--host-index is {host}. Use 0 to {args.hosts - 1}, or raise --hosts.")
    coordinator = args.coordinator or f"127.0.0.1:{_free_port()}"
    cluster.split_address(coordinator)
    command = _command(args.program, args.module)

    environ = {"PYTHONUNBUFFERED": "1", **os.environ}
    if args.cpu_devices:
        environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(args.cpu_devices)}
    count, environs = args.processes, {}
    for local in range(count):
        rank = host * count + local
        place = cluster.Place(cluster.OWN, rank, args.hosts * count, local, count, coordinator)
        environs[rank] = environ | place.variables()
    return _supervise(command, environs)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _command(words: Sequence[str], module: bool) -> list[str]:
    words = list(words[1:] if words[:1] == ["--"] else words)
    if not words:
        raise ConfigError("Name a program to run, as in: zerojax launch -n 2 train.py")
    python = sys.executable
    if module or words[0] == "zerojax":
        words.insert(0, "-m")
    elif not words[0].endswith(".py"):
        found = shutil.which(words[0])
        if found is None:
            raise ConfigError(f"{words[0]!r} is neither a .py file nor a command on the PATH.")
        is_python = re.fullmatch(r"python[\d.]*", os.path.basename(found))
        if not (is_python and words[1:] and (words[1] == "-m" or words[1].endswith(".py"))):
            return words
        python, *words = words
    if words[0] != "-m" and not os.path.isfile(words[0]):
        raise ConfigError(f"The script {words[0]!r} does not exist.")
    return [python, "-m", __name__, *words]


def _supervise(command: list[str], environs: dict[int, dict[str, str]]) -> int:
    children: dict[int, subprocess.Popen[bytes]] = {}
    ended: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()

    def send(number: int) -> None:
        for child in children.values():
            # The group holds the program's own children too, such as data loaders.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, number)

    def forward(number: int, _: object) -> None:
        # Not to the groups: a data loader that died now would keep its process from saving.
        for child in children.values():
            child.send_signal(number)
        if number == signal.SIGINT:  # A second Ctrl-C does not wait for them.
            signal.signal(number, signal.default_int_handler)

    def watch(rank: int) -> None:
        ended.put((rank, children[rank].wait()))

    forwarded = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    handlers = {
        number: signal.signal(number, forward)
        for number in forwarded
        if signal.getsignal(number) != signal.SIG_IGN  # As under nohup.
    }
    # The children see this pipe close if the launcher is killed.
    lifeline, held = os.pipe()
    failures: list[tuple[int, int]] = []
    try:
        for rank, environ in environs.items():
            children[rank] = subprocess.Popen(
                command,
                env=environ | {"ZEROJAX_LIFELINE": str(lifeline)},
                stdin=subprocess.DEVNULL if children else None,
                pass_fds=[lifeline],
                start_new_session=True,
            )
            threading.Thread(target=watch, args=(rank,), daemon=True).start()
        deadline = None
        with contextlib.suppress(queue.Empty):
            for _ in children:
                rank, status = ended.get(timeout=deadline and max(deadline - time.monotonic(), 0))
                if status:
                    failures.append((rank, status))
                    deadline = deadline or time.monotonic() + _GRACE_SECONDS
    finally:
        send(signal.SIGKILL)
        for child in children.values():
            child.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.close(lifeline)
        os.close(held)
    if not failures:
        return 0
    rank, status = min(failures, key=lambda failure: failure[1] == cluster.BYSTANDER)
    how = f"exited with status {status}" if status > 0 else f"died: {signal.strsignal(-status)}"
    print(f"zerojax launch: process {rank} {how}. All processes have stopped.", file=sys.stderr)
    return status if status > 0 else 128 - status


def _run_program() -> None:
    """Runs a script or module in a child as Python would, but lets a failing `sys.exit` end it.

    No hook sees an exit status, and JAX's shutdown would hold the process for five minutes.
    """

    def die_with_launcher() -> None:
        os.read(int(os.environ["ZEROJAX_LIFELINE"]), 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=die_with_launcher, daemon=True).start()
    try:
        if sys.argv[1] == "-m":
            del sys.argv[:2]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            del sys.argv[0]
            sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as request:
        jax = sys.modules.get("jax")
        if not (request.code and jax and jax.distributed.is_initialized()):
            raise
        from zerojax.distributed import failure

        if isinstance(request.code, int):
            failure.stop(f"exit status {request.code}", request.code)
        failure.report_and_stop(str(request.code))


if __name__ == "__main__":
    _run_program()
