"""The rich console that the commands print their tables on."""

from rich.console import Console


class PlainConsole(Console):
    """Takes no text for markup or emoji codes, and leaves a closed pipe to `main`."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, highlight=False, markup=False, emoji=False)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means findings
