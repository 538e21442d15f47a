"""The package's errors, each also the built-in that a caller would catch, and their wording."""

import difflib
from collections.abc import Collection, Iterable


class Error(Exception):
    """The root of all errors that te-compat raises."""


class Unavailable(Error, ImportError):
    """A name or package is absent here, or is installed and fails to import."""


class InvalidValue(Error, ValueError):
    """An argument or a file holds a value that can never work."""


class InvalidType(Error, TypeError):
    """An argument has the wrong type or dtype."""


class Unsupported(Error, NotImplementedError):
    """The request is sound, but this install, GPU or module cannot serve it."""


class MissingFile(Error, FileNotFoundError):
    """A file that was asked for does not exist."""


class FileFailure(Error, OSError):
    """The operating system refused a read or a write."""


class OutOfMemory(Error, MemoryError):
    """The machine has no room for what a sound file holds."""


class Refusal(Exception):
    """A reader's complaint. `refusing` puts the file's name before it, to make a sentence."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, with a space before it, or nothing."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(name.lower(), by_lowercase, n=3)
    return f" Did you mean {' or '.join(repr(by_lowercase[n]) for n in near)}?" if near else ""


def some(keys: Collection[str], count: int = 5) -> str:
    """The first `count` keys, quoted, and how many more there are."""
    more = f" and {len(keys) - count} more" if len(keys) > count else ""
    return ", ".join(map(repr, list(keys)[:count])) + more


def printable(text: str) -> str:
    """Spells out control characters, line breaks and bytes that no encoding could decode."""
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def printable_lines(text: str) -> str:
    """Keeps a message's line breaks, and indents what follows them."""
    return "\n  ".join(map(printable, text.split("\n")))


def _escape(char: str) -> str:
    is_raw_byte = "\udc80" <= char <= "\udcff"  # as os.fsdecode keeps it
    return f"\\x{ord(char) & 0xFF:02x}" if is_raw_byte else ascii(char)[1:-1]
