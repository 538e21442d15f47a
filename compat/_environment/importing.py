"""Imports each native package once, first in a child process where it could abort this one."""

import dis
import importlib
import importlib.util
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from compat._environment.bytecode import code_in

# A module's top level, in a stack that faulthandler has dumped.
_DUMPED_FRAME = re.compile(r'File "([^<].*)", line (\d+) in <module>')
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


@dataclass(frozen=True)
class Failure:
    """Why an import failed. `files` are the modules that were being imported, outermost first."""

    description: str
    error: BaseException | None = None
    files: tuple[str, ...] = ()

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        chain = [error]
        while (cause := chain[-1].__cause__) is not None and cause not in chain:
            chain.append(cause)
        root = chain[-1]
        ends = dict.fromkeys((error, root))
        parts = [f"{type(link).__name__}: {link}".rstrip(": ") for link in ends]
        frames = (frame for link in chain for frame, _ in traceback.walk_tb(link.__traceback__))
        files = [frame.f_code.co_filename for frame in frames if frame.f_code.co_name == "<module>"]
        # Compiled code has no frame. The loader names it, in the error or in its message.
        if isinstance(root, ImportError | OSError):
            named = re.match(r"(/[^:]+\.so[.\d]*): (?!version)", str(root))
            path = named[1] if named else getattr(root, "path", None)
            if path and ".so" in Path(path).suffixes and "cannot import name" not in str(root):
                files.append(path)
        return cls(", caused by ".join(parts), error, tuple(files))

    @classmethod
    def of_crash(cls, status: int | None, printed: bytes, stack: bytes) -> "Failure":
        """Describes a child's death from its exit status, its output and faulthandler's dump."""
        how = f"exit status {status}"
        if status is not None and status < 0:
            how = signal.strsignal(-status) or how
        last_lines = printed.decode(errors="replace").strip().splitlines()[-2:]
        description = ": ".join((f"it crashed the process ({how})", *map(str.strip, last_lines)))
        return cls(description, files=_files_in_dump(stack))

    @classmethod
    def of_hang(cls, seconds: float, stack: bytes) -> "Failure":
        return cls(f"it hung for {seconds:g} s", files=_files_in_dump(stack))


# Each import is tried once: a retry would meet half-loaded libraries and hide the first cause.
_outcomes: dict[str, Failure | None] = {}


def import_failure(module: str) -> Failure | None:
    """Import the module; return why that failed, or None if it worked."""
    if module not in _outcomes:
        try:
            importlib.import_module(module)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # native loaders raise anything, SystemExit included
            _outcomes.setdefault(module, Failure.of(error))
        else:
            _outcomes.setdefault(module, None)
    return _outcomes[module]


def known_failure(module: str) -> Failure | None:
    """Why an earlier import of the module failed. Imports nothing."""
    return _outcomes.get(module)


def assume_failure(module: str, failure: Failure) -> None:
    """Never import this module here: it crashed or hung in another process."""
    _outcomes[module] = failure


def module_file(module: str) -> Path | None:
    """A module's file, found without an import. A bare folder, as an uninstall leaves, has none."""
    name, *parts = module.split(".")
    try:
        spec = importlib.util.find_spec(name)
        for part in parts:  # `find_spec` would import the parents
            folders = list(spec.submodule_search_locations or ()) if spec else []
            name = f"{name}.{part}"
            spec = PathFinder.find_spec(part, folders) or _editable_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin else None


def _editable_spec(module: str) -> ModuleSpec | None:
    """setuptools maps an editable part of a namespace, as `megatron.core` is, in its own finder."""
    finders = (finder for finder in sys.meta_path if "__editable__" in repr(finder))
    return next(filter(None, (finder.find_spec(module, None) for finder in finders)), None)


def package_directory(package: str) -> Path | None:
    """Where a package lives."""
    file = module_file(package)
    return file.parent if file else None


def text_of(file: Path) -> str:
    """A file's text, or nothing if it cannot be read."""
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def try_without_gpu(module: str) -> None:
    """Import it in a child, and record a crash or hang. Exceptions are left to the real import."""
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


def _files_in_dump(stack: bytes) -> tuple[str, ...]:
    dump = stack.decode(errors="replace")
    frames = _DUMPED_FRAME.findall(dump)
    files = [file for file, _ in reversed(frames)]
    # An extension that dies while it loads shows only in the line that imports it.
    if frames and re.search(r" in (create|exec)_module", dump.partition(" in <module>")[0]):
        importer, line = frames[0]
        if (module := _imported_at(Path(importer), int(line))) and (file := module_file(module)):
            files.append(str(file))
    return tuple(files)


def _imported_at(file: Path, line: int) -> str | None:
    """The top-level module that this line imports. From bytecode, since the source may be gone."""
    if (code := code_in(str(file.parent), file.stem)) is None:
        return None
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    steps = [step for step in dis.get_instructions(code) if any(step.offset in s for s in spans)]
    steps = [step for step in steps if step.opname not in ("EXTENDED_ARG", "RESUME")]
    # An import loads its level, which is 0 unless it is relative, and then the names to take.
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and level.argval == 0:
            return str(step.argval).partition(".")[0]
    return None
