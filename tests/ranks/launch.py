"""Starts real MPI jobs, on loopback, that cannot outlive their test."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from support import ROOT

MPIEXEC = Path(sysconfig.get_path("scripts")) / "mpiexec"  # From the mpich package.
ON_LOOPBACK = ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
TRANSPORTS = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def mpiexec(ranks, *arguments, folder=ROOT):
    """The finished job of `python *arguments`. One that hangs is killed, and fails the test."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    environment = {**os.environ, **TRANSPORTS, "PYTHONPATH": path}
    environment.pop("OMP_NUM_THREADS", None)
    command = [MPIEXEC, *ON_LOOPBACK, "-n", ranks, sys.executable, *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        list(map(str, command)), cwd=folder, env=environment, text=True, **pipes
    ) as job:
        try:
            stdout, stderr = job.communicate(timeout=200)
        finally:
            job.terminate()  # mpiexec passes it on to the ranks.
    return subprocess.CompletedProcess(command, job.returncode, stdout, stderr)
