"""Runs steps in a child process, so that a crash or hang in native code ends only that step."""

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
class Accident:
    description: str


def run_steps(steps: Steps, timeout: float) -> dict[str, Any]:
    """Each step's result, in order, up to the first that ends in an `Accident`."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    results: dict[str, Any] = {}
    with tempfile.NamedTemporaryFile() as log, receiver:
        child = context.Process(target=_serve, args=(steps, sender, log.name))
        child.start()
        sender.close()
        try:
            for name in steps:
                try:
                    if receiver.poll(timeout):
                        results[name] = receiver.recv()
                    else:
                        results[name] = Accident(f"it hung for {timeout:g} s")
                except EOFError:
                    child.join(timeout)
                    results[name] = Accident(_death(child.exitcode, Path(log.name).read_bytes()))
                if isinstance(results[name], Accident):
                    break
        finally:
            child.kill()
            child.join(timeout=5)  # a process stuck in a driver outlives SIGKILL
    return results


def _serve(steps: Steps, sender: Connection, log: str) -> None:
    with Path(log).open("ab") as file:  # native code prints, and would spoil our own output
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    for step in steps.values():
        os.ftruncate(2, 0)  # so that the last words are this step's
        try:
            sender.send(step())
        except Exception as error:
            sender.send(Accident(Failure.of(error).description))
            return


def _death(status: int | None, printed: bytes) -> str:
    how = f"exit status {status}"
    if status is not None and status < 0:
        how = signal.strsignal(-status) or how
    last_lines = printed.decode(errors="replace").strip().splitlines()[-2:]
    return ": ".join((f"it crashed the process ({how})", *map(str.strip, last_lines)))
