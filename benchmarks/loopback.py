"""Starts MPI jobs that stay on this machine's loopback, for the benchmark and the tests."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parent.parent
MPIEXEC = Path(sysconfig.get_path("scripts")) / "mpiexec"  # From the mpich package.
ON_LOOPBACK = ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
SETTINGS = {
    "UCX_TLS": "self,sm",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
}
# The first would hide how ranks share the cores. The others hold a peer's BLAS back.
UNSET = ("OMP_NUM_THREADS", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def mpiexec(ranks, *arguments, folder=ROOT):
    """The finished job of `python *arguments`. One that hangs is ended, and raises."""
    environment = {key: value for key, value in os.environ.items() if key not in UNSET} | SETTINGS
    command = list(map(str, [MPIEXEC, *ON_LOOPBACK, "-n", ranks, sys.executable, *arguments]))
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes) as job:
        try:
            stdout, stderr = job.communicate(timeout=200)
        finally:
            job.terminate()  # mpiexec passes it on to the ranks.
    return subprocess.CompletedProcess(command, job.returncode, stdout, stderr)
