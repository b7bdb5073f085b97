"""Runs a test module's functions on several ranks, which meet through a file and talk on the loopback interface."""

import datetime
import importlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
COLLECTIVE_SECONDS, JOB_SECONDS = 120, 600


def run_python(*arguments):
    """Run Python to its end. It has its own session, so that a job that hangs is killed with all its ranks."""
    variables = dict(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK, OMP_NUM_THREADS="1")
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command, pipes = [sys.executable, *map(str, arguments)], dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=JOB_SECONDS)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its workers
            raise
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def run_on_ranks(checks, size, device="cpu"):
    """Call each `check(device)` in turn on `size` processes. Starting them is slow, so one test runs many."""
    module, names = Path(checks[0].__code__.co_filename).stem, [check.__name__ for check in checks]
    with tempfile.TemporaryDirectory() as folder:
        job = run_python("-c", f"import comm_ranks; comm_ranks.start{(module, names, size, device, folder)!r}")

        def outcome(name, rank):
            file = Path(folder, f"{name}.{rank}")
            return file.read_text() if file.exists() else f"rank {rank} did not get this far:\n{job.stderr[-4000:]}"

        for name in names:
            if failures := "".join(outcome(name, rank) for rank in range(size)):
                pytest.fail(f"{name} on {size} ranks\n{failures}", pytrace=False)


def start(module, names, size, device, folder):
    importlib.import_module(module)  # once, for all the ranks that are forked
    context = multiprocessing.get_context("fork" if device == "cpu" else "spawn")
    ranks = [context.Process(target=_rank, args=(module, names, size, device, folder, rank)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + JOB_SECONDS - 30
    for rank in ranks:
        rank.join(max(deadline - time.monotonic(), 0))
        rank.kill()


def _rank(module, names, size, device, folder, rank):
    if device == "cuda":
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=COLLECTIVE_SECONDS)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", timeout, world_size=size, rank=rank)
    failure = ""
    for name in names:
        torch.manual_seed(0)  # every rank draws every rank's inputs, and so knows what to expect
        try:
            getattr(importlib.import_module(module), name)(torch.device(device))
        except BaseException:
            failure = f"rank {rank}: {traceback.format_exc()}"
        Path(folder, f"{name}.{rank}").write_text(failure)
        if failure:  # the ranks are out of step now, and leaving tells the others so
            break
    os._exit(0)
