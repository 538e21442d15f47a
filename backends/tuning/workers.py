"""A child process that runs one call at a time, and is replaced when it crashes or hangs."""

import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from compat._environment.importing import Failure

_Result = TypeVar("_Result")


class Failed(Exception):
    """A call raised, crashed or hung."""


class OutOfTime(Exception):
    """The deadline came before the answer."""


class Worker:
    """`setup` runs in each new process. `is_sound` raises if an error has spoiled the process."""

    _is_ready: bool

    def __init__(
        self, deadline: float, setup: Callable[[], object], is_sound: Callable[[], object]
    ) -> None:
        self.deadline, self._hooks = deadline, (setup, is_sound)
        self._start()

    def call(self, timeout: float, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """`timeout` does not count the process's start, which only the deadline limits."""
        if time.monotonic() >= self.deadline:
            raise OutOfTime
        if self._pipe.closed:
            self._start()
        try:
            if not self._is_ready:
                self._is_ready = self._receive(float("inf"))
            self._pipe.send((function, arguments))
            result, error, is_spoiled = self._receive(timeout)
        except (EOFError, ConnectionError):
            if time.monotonic() >= self.deadline:  # interrupted
                raise OutOfTime from None
            self._process.join(1)
            self._log.seek(0)
            crash = Failure.of_crash(self._process.exitcode, self._log.read(), b"")
            result, error, is_spoiled = None, crash.description, True
        if is_spoiled:
            self.stop()
        if error is not None:
            raise Failed(error)
        answer: _Result = result
        return answer

    def interrupt(self) -> None:
        """Ends any call, from another thread, and refuses new ones."""
        self.deadline = 0
        self._process.kill()

    def stop(self) -> None:
        self._process.kill()
        self._process.join(1)  # a process stuck in a driver outlives SIGKILL
        self._pipe.close()
        self._log.close()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (`stop` closes it)
        process = context.Process(target=_serve, args=(theirs, self._log.name, *self._hooks))
        process.start()
        theirs.close()
        self._process, self._is_ready = process, False

    def _receive(self, timeout: float) -> Any:
        left = self.deadline - time.monotonic()
        if self._pipe.poll(max(min(timeout, left), 0)):
            return self._pipe.recv()
        self.stop()
        raise OutOfTime if left <= timeout else Failed(f"it hung for {timeout:g} s")


def _serve(
    pipe: Connection, log: str, setup: Callable[[], object], is_sound: Callable[[], object]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    with Path(log).open("ab") as file:  # compilers print, and would spoil our own output
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    setup()
    pipe.send(True)
    while True:
        function, arguments = pipe.recv()
        os.ftruncate(2, 0)
        try:
            pipe.send((function(*arguments), None, False))
        except Exception as error:
            description = Failure.of(error).description
            try:
                is_sound()
            except Exception:
                pipe.send((None, description, True))
            else:
                pipe.send((None, description, False))
