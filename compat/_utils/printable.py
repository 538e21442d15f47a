"""Escapes names and messages that came from outside, so that a terminal shows them as text."""


def printable(text: str) -> str:
    """Spells out control characters, line breaks and bytes that no encoding could decode."""
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def printable_lines(text: str) -> str:
    """Keeps a message's line breaks, and indents what follows them."""
    return "\n  ".join(map(printable, text.split("\n")))


def _escape(char: str) -> str:
    is_raw_byte = "\udc80" <= char <= "\udcff"  # as os.fsdecode keeps it
    return f"\\x{ord(char) & 0xFF:02x}" if is_raw_byte else ascii(char)[1:-1]
