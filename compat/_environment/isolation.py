"""Runs steps in a child process, so that a crash or hang in native code ends only that step."""

import faulthandler
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from compat._environment.importing import Failure

Steps = Mapping[str, Callable[[], Any]]


@dataclass(frozen=True)
class Crash:
    """A step that crashed, hung or raised. `files` are as in `Failure`."""

    description: str
    files: tuple[str, ...] = ()


def run_steps(steps: Steps, timeout: float) -> dict[str, Any]:
    """Each step's result, in order, up to the first that ends in a `Crash`."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    results: dict[str, Any] = {}
    with tempfile.NamedTemporaryFile() as log, tempfile.NamedTemporaryFile() as stack, receiver:
        child = context.Process(target=_serve, args=(steps, sender, log.name, stack.name))
        child.start()
        sender.close()
        try:
            for name in steps:
                try:
                    if receiver.poll(timeout):
                        results[name] = receiver.recv()
                    else:
                        child.terminate()  # which makes it dump its stack
                        child.join(timeout=1)
                        hang = Failure.of_hang(timeout, stack.read())
                        results[name] = Crash(hang.description, hang.files)
                except EOFError:
                    child.join(timeout)
                    crash = Failure.of_crash(child.exitcode, log.read(), stack.read())
                    results[name] = Crash(crash.description, crash.files)
                if isinstance(results[name], Crash):
                    break
        finally:
            child.kill()
            child.join(timeout=5)  # a process stuck in a driver outlives SIGKILL
    return results


def _serve(steps: Steps, sender: Connection, log: str, stack: str) -> None:
    with Path(log).open("ab") as file:  # native code prints, and would spoil our own output
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    dump = os.open(stack, os.O_WRONLY)
    faulthandler.enable(dump, all_threads=False)
    faulthandler.register(signal.SIGTERM, dump, all_threads=False, chain=True)
    for step in steps.values():
        os.ftruncate(2, 0)  # so that the log holds only this step's output
        try:
            sender.send(step())
        except Exception as error:
            failure = Failure.of(error)
            sender.send(Crash(failure.description, failure.files))
            return
