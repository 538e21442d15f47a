"""Takes the place of the compiled `transformer_engine_torch`, and invents each name asked of it.

Enough for TE's Python source to import. It shows layout and signatures, and computes nothing.
"""

IS_STAND_IN = True


class _Member:
    def __init__(self, name, value):
        self.name, self.value = name, value

    def __int__(self):
        return self.value

    __index__ = __int__


class _Invented(type):
    """A class that can also pass for a function or for an enum."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return cls.__members__.setdefault(name, _Member(name, len(cls.__members__)))


def _ignore_arguments(self, *args, **kwargs):
    pass


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    globals()[name] = _Invented(name, (), {"__members__": {}, "__init__": _ignore_arguments})
    return globals()[name]
