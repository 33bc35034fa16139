"""Joins a run's processes: those that `torchrun` or `srun` started, or `compute.processes` new ones."""

import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist

from esmdriver import plugins
from esmdriver.errors import InputError, RunError
from esmdriver.namelist.values import Settings
from esmdriver.parallel.communicator import TIMEOUT, Communicator, PeerLost
from esmkernels.threads import CORES, limit_cores

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

WORKER = "esmdriver.runtime.worker"  # The program of each process that is started here.
ANSWER = "esmdriver's answer: "  # It sets that line apart from any that a library prints.

Job = Callable[..., object]  # It takes the settings as a mapping, the communicator and the process's `Stopper`.


@contextmanager
def communicator_for(settings: Settings, size: int, job: Job) -> Iterator[Communicator]:
    """Gives this process its communicator: with a launcher's processes if there is one, and otherwise with `size`.

    Processes that are started here call `job`, with the settings as a mapping.
    """
    env = os.environ
    if "MASTER_ADDR" in env and "RANK" in env and int(env.get("WORLD_SIZE", 1)) > 1:
        joining = _joined_under_torchrun()
    elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _in_slurm_shell():
        joining = _joined_under_srun()
    elif size > 1:
        joining = _started(settings, size, job)
    else:
        joining = nullcontext(Communicator())
    with joining as communicator:
        yield communicator


def _joined_under_torchrun() -> AbstractContextManager[Communicator]:
    env = os.environ
    return joined(
        address="env://",
        rank=int(env["RANK"]),
        size=int(env["WORLD_SIZE"]),
        local_rank=int(env.get("LOCAL_RANK", env.get("SLURM_LOCALID", 0))),
        one_node=env.get("LOCAL_WORLD_SIZE") == env["WORLD_SIZE"],
    )


def _joined_under_srun() -> AbstractContextManager[Communicator]:
    env = os.environ
    one_node = env.get("SLURM_STEP_NUM_NODES", "1") == "1"
    host = "127.0.0.1" if one_node else _first_host(env["SLURM_STEP_NODELIST"])
    port = 15000 + (31 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])) % 15000
    return joined(
        address=f"tcp://{env.get('MASTER_ADDR', host)}:{env.get('MASTER_PORT', port)}",
        rank=int(env["SLURM_PROCID"]),
        size=int(env["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(env["SLURM_LOCALID"]),
        one_node=one_node,
    )


def _in_slurm_shell() -> bool:
    """Under `srun --pty bash` only one task has the shell, so no other will come. Its own `srun`'s have no terminal."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        with open("/dev/tty"):
            return True
    except OSError:
        return False


def _first_host(nodes: str) -> str:
    """Returns the first of a Slurm host list, such as `gpu[03-05,9],cpu1`."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]


@contextmanager
def joined(address: str, rank: int, size: int, local_rank: int, one_node: bool) -> Iterator[Communicator]:
    """Joins the processes that meet at an address, and shares the machine's cores with them."""
    with ExitStack() as stack:
        if one_node and "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
            stack.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
        hook = sys.excepthook
        dist.init_process_group("gloo", address, TIMEOUT, size, rank)
        sys.excepthook = hook
        stack.callback(dist.destroy_process_group)
        communicator = Communicator(rank, size, local_rank)
        limit_cores(max(1, CORES // communicator.neighbours()))
        stack.callback(limit_cores, CORES)
        yield communicator


@contextmanager
def _started(settings: Settings, size: int, job: Job) -> Iterator[Communicator]:
    """Starts the other processes, as their root. They end when their standard input closes, so cannot outlive it."""
    if dist.is_initialized():
        raise InputError(
            "Only one run at a time can have several processes. Close the other, or set 'compute.processes: 1'."
        )
    namelist = settings.resolved()
    parcel = plugins.pack(namelist)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        workers = []
        address = f"file://{folder}/meeting"
        over = threading.Event()
        environment = python_environment()
        for _ in range(1, size):
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            workers.append(
                stack.enter_context(subprocess.Popen([sys.executable, "-m", WORKER], env=environment, **pipes))
            )
        for rank, worker in enumerate(workers, 1):
            _send(worker, (address, rank, size, f"{job.__module__}:{job.__name__}", namelist, parcel))
        for worker in workers:
            _wait_until_ready(worker)
        if torch.cuda.is_available():
            threading.Thread(target=_watch, args=(workers, over), daemon=True).start()
        stack.callback(over.set)
        try:
            with joined(address, 0, size, 0, True) as communicator:
                yield communicator
        except PeerLost as error:
            for rank, worker in enumerate(workers, 1):
                with suppress(subprocess.TimeoutExpired):
                    if (code := worker.wait(0.5)) < 0:
                        error.args = (f"Process {rank} was killed by signal {-code}. {error}",)
            raise


def _send(worker: subprocess.Popen, orders: tuple) -> None:
    assert worker.stdin
    with suppress(BrokenPipeError):
        pickle.dump(orders, worker.stdin)
        worker.stdin.flush()


def _wait_until_ready(worker: subprocess.Popen) -> None:
    """A process answers its orders with one line of JSON: null, or what is wrong with its plug-ins."""
    assert worker.stdout
    answer = next((line for line in worker.stdout if line.startswith(ANSWER.encode())), None)
    if answer is None:
        raise RunError("One of the run's processes could not start.")
    if problem := json.loads(answer.removeprefix(ANSWER.encode())):
        raise InputError(problem)


def python_environment() -> dict[str, str]:
    """Returns an environment in which another Python finds the same packages."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def follow_parent() -> None:
    """Ends this process when its standard input closes."""

    def follow() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


def _watch(workers: list[subprocess.Popen], over: threading.Event) -> None:
    """NCCL, unlike gloo, goes on waiting for a process that has died."""
    while not over.wait(1):
        if any(worker.poll() for worker in workers):
            time.sleep(30)
            if not over.is_set():
                print(
                    "error: One of the run's processes has died. The same command continues the run.", file=sys.stderr
                )
                os._exit(1)
