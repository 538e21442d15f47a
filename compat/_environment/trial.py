"""Tries an import in a child process first, where it could abort this one."""

import signal
import subprocess
import sys
import tempfile

from compat._environment.importing import Failure, assume_failure, known_failure

WITHOUT_A_GPU = "with no GPU visible"
_TIMEOUT = 300
# Not multiprocessing, which would run the caller's main module again and refuses daemons.
# The alarm ends a child that hangs, even after its parent has been killed.
_CHILD = f"""
import faulthandler, os, resource, signal, sys
module, stack, *sys.path[:] = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.alarm({_TIMEOUT})
dump = open(stack, "w")
faulthandler.enable(dump, all_threads=False)
faulthandler.register(signal.SIGALRM, dump, all_threads=False, chain=True)
try:
    import torch
    __import__(module)
finally:
    os._exit(0)
"""


def try_without_gpu(module: str) -> None:
    """Rules the import out if it kills a child. An exception is left for the real import."""
    if module in sys.modules or known_failure(module):
        return
    try:
        with tempfile.NamedTemporaryFile() as stack:
            child = subprocess.run(
                [sys.executable, "-c", _CHILD, module, stack.name, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            dump = stack.read()
    except OSError:  # no child can start, and most builds import well
        return
    if child.returncode == -signal.SIGALRM:
        assume_failure(module, Failure.of_hang(_TIMEOUT, dump))
    elif child.returncode:
        crash = Failure.of_crash(child.returncode, child.stdout, dump)
        assume_failure(module, Failure(f"{WITHOUT_A_GPU}, {crash.description}", files=crash.files))
