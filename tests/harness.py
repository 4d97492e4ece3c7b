"""Run test code on warm processes.

A distributed test is an ordinary function whose first argument is the world:

    @distributed(1, 2, 3)
    def test_sum(world, tmp_path):        # other arguments are fixtures or parameters, pickled
        assert world.reduce(1) == world.size

`run(2, function, *args)` does the same from inside a test, and returns each process's result.
Both take these options:

    machines=2   spread the processes over that many pretend machines, which talk through gloo
    fresh=True   new processes, ended afterwards: for tests that break the connection or exit
    init={...}   arguments for `paceline.init`
    timeout=120  seconds until the test fails

`attempt` is `run` for failures: it returns each process's result or exception. Processes use a
GPU each where there are enough, and otherwise the CPU, so put tensors on `world.device`.
With `pytest --share-gpu`, they all use the first GPU, and talk through gloo. The simulated device
serves any number of them.
"""

import atexit
import contextlib
import functools
import inspect
import multiprocessing
import os
import socket
import sys
import time
import traceback
from multiprocessing.connection import wait

import cloudpickle
import psutil
import pytest
import torch
import torch.distributed as dist

from paceline._torch.compile import _for_each_shape
from paceline.group import comm_of
from paceline.launching.pickling import dumps
from paceline.parallel.registry import registry_of

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"),
        *("pytest", "hypothesis.strategies", "paceline.engine", "paceline.checkpoint"),
    ]
)
ACCELERATOR = (
    torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else None
)
_MOST_POOLS = 5
_MOST_THREADS = 100  # In a process. Each group has its own, which poll and slow all later tests.
_pools = {}
share_gpu = False
only_counts = None


class Died(Exception):
    """A process ended without a result."""


def distributed(*counts, **options):
    def decorate(test):
        @functools.wraps(test)
        def on_processes(processes, **arguments):
            run(processes, functools.partial(test, **arguments), **options)

        _, *others = inspect.signature(test).parameters.values()
        count = inspect.Parameter("processes", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        on_processes.__signature__ = inspect.Signature([count, *others])
        return pytest.mark.parametrize("processes", counts)(on_processes)

    return decorate


def run(processes, function, *args, **options):
    outcomes = attempt(processes, function, *args, patient=False, **options)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def attempt(
    processes, function, *args, machines=1, fresh=False, init=None, timeout=120, patient=True
):
    is_on_cpu = machines > 1 or (init or {}).get("device") == "cpu"
    if only_counts is not None and (processes not in only_counts or is_on_cpu):
        pytest.skip("not for these GPUs")
    key = (processes, machines, repr(init))
    pool = (None if fresh else _pools.pop(key, None)) or _Pool(processes, machines, init or {})
    healthy = False
    try:
        outcomes = pool.call(dumps((function, args)), timeout, patient)
        healthy = not any(isinstance(outcome, BaseException) for outcome in outcomes)
    finally:
        if healthy and not fresh and pool.threads() < _MOST_THREADS:
            _pools[key] = pool
        else:
            pool.close()
    if len(_pools) > _MOST_POOLS:
        _pools.pop(next(iter(_pools))).close()
    return outcomes


@atexit.register
def close_pools():
    while _pools:
        _pools.popitem()[1].close()


class _Pool:
    def __init__(self, size, machines, init):
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self.store = dist.TCPStore(
            "127.0.0.1",
            port,
            None,
            True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        if share_gpu and size > 1 and machines == 1 and ACCELERATOR != "sim":
            init = {"device": f"{ACCELERATOR}:0", "backend": "gloo"} | init
        elif ACCELERATOR != "sim" and (torch.accelerator.device_count() < size or machines > 1):
            init = {"device": "cpu"} | init
        per_machine = -(-size // machines)
        self.pipes, self.processes = [], []
        for rank in range(size):
            variables = {
                "RANK": rank,
                "WORLD_SIZE": size,
                "LOCAL_RANK": rank % per_machine,
                "LOCAL_WORLD_SIZE": min(per_machine, size - rank // per_machine * per_machine),
                "GROUP_RANK": rank // per_machine,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
                "TORCHELASTIC_USE_AGENT_STORE": True,
                "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            }
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(theirs, variables, init))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def call(self, job, timeout, patient):
        for pipe in self.pipes:
            pipe.send_bytes(job)
        outcomes, deadline = {}, time.monotonic() + timeout
        while pending := [pipe for pipe in self.pipes if pipe not in outcomes]:
            ready = wait(pending, max(0, deadline - time.monotonic()))
            if not ready:
                ranks = [self.pipes.index(pipe) for pipe in pending]
                pytest.fail(f"Processes {ranks} did not finish in {timeout} s; others: {outcomes}")
            for pipe in ready:
                try:
                    outcomes[pipe] = cloudpickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    outcomes[pipe] = Died(f"process {self.pipes.index(pipe)} ended")
                if isinstance(outcomes[pipe], BaseException) and not patient:
                    return [outcomes[pipe]]
        return [outcomes[pipe] for pipe in self.pipes]

    def threads(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.processes[0].pid).num_threads()
        return 0

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()


def _serve(pipe, variables, init):
    import paceline

    os.environ.update({name: str(value) for name, value in variables.items()})
    multiprocessing.set_start_method("fork", force=True)  # For loaders' workers, as in a script.
    torch.set_num_threads(1)
    world = paceline.init(**init)
    try:
        while True:
            pipe.send_bytes(_outcome(world, pipe.recv_bytes()))
    except (EOFError, SystemExit):
        atexit._run_exitfuncs()  # As a script does; multiprocessing skips them.


@contextlib.contextmanager
def _settings_restored(world):
    """An engine changes its process, a bitwise one the most, and the next test gets that."""
    dynamo = {name: getattr(torch._dynamo.config, name) for name in _for_each_shape()}
    try:
        yield
    finally:
        registry = registry_of(comm_of(world))
        registry.models.clear()  # Or they stay until the garbage collector happens to run.
        if registry.has_bitwise:
            registry.has_bitwise = False
            torch.use_deterministic_algorithms(False)
            torch.backends.mha.set_fastpath_enabled(True)
            torch.set_autocast_cache_enabled(True)
            torch.set_num_threads(1)
            for name, value in dynamo.items():
                setattr(torch._dynamo.config, name, value)


def _outcome(world, job):
    try:
        function, args = cloudpickle.loads(job)
        with _settings_restored(world):
            result = function(world, *args)
        if (context := comm_of(world).context).recorder.failure is None:
            context.late_checks.make_all()  # As at a script's end.
        return dumps(result)
    except (Exception, pytest.fail.Exception) as error:  # noqa: BLE001 (sent to the test)
        account = f"On process {world.rank} of {world.size}:\n{traceback.format_exc()}"
        error.add_note(account)
        try:
            cloudpickle.loads(packed := dumps(error))
        except Exception:  # noqa: BLE001 (whatever stops it travelling, its text still can)
            packed = dumps(AssertionError(account))
        return packed
