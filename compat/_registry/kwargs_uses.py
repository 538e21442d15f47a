"""What a function does with its `**kwargs`: from its source, or without that from its bytecode."""

import ast
import dis
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

from compat._environment.bytecode import walk


class Call(NamedTuple):
    """`holder.method(**kwargs)`."""

    holder: str  # a variable's name, SUPER, or empty for any other expression
    method: str


SUPER = "super()"
ANY = Call("", "")  # any other use, which may take every keyword
Use = str | Call  # a string is a key that the function reads


@functools.cache
def uses_of_kwargs(function: Callable[..., Any]) -> set[Use] | None:
    """None if the function has neither source nor bytecode that we can read."""
    name = [*inspect.signature(function).parameters][-1]
    with suppress(OSError, TypeError, SyntaxError):
        return in_source(ast.parse(textwrap.dedent(inspect.getsource(function))), name)
    function = inspect.unwrap(function)
    if inspect.isfunction(getattr(function, "__func__", function)) and _bytecode_is_understood():
        return in_bytecode(function.__code__, name)
    return None


def in_source(definition: ast.AST, name: str) -> set[Use]:
    uses: dict[ast.AST, Use] = {}
    for node in ast.walk(definition):  # from the outside in
        match node:
            case (
                ast.Call(ast.Attribute(holder, "pop" | "get"), [ast.Constant(str(key)), *_])
                | ast.Subscript(holder, ast.Constant(str(key)))
                | ast.Compare(ast.Constant(str(key)), _, [holder])
            ):
                uses[holder] = key
            case ast.Call(ast.Attribute(holder, method), keywords=keywords):
                is_super = isinstance(holder, ast.Call) and ast.unparse(holder.func) == "super"
                call = Call(SUPER if is_super else getattr(holder, "id", ""), method)
                uses |= {keyword.value: call for keyword in keywords if keyword.arg is None}
            case ast.Name():
                uses.setdefault(node, ANY)
    return {use for node, use in uses.items() if getattr(node, "id", None) == name}


def in_bytecode(definition: CodeType, name: str) -> set[Use]:
    uses = set()
    for code in walk(definition):
        # Other operations on a cell only hand it to an inner function, which the walk reaches.
        access = "DEREF" if name in code.co_cellvars + code.co_freevars else "FAST"
        steps = list(_steps(code))
        for at, step in enumerate(steps):
            if step.arg == name and access in step.op:
                uses.add(_use(steps[:at], steps[at + 1 :]) if "LOAD" in step.op else ANY)
    return uses


class _Step(NamedTuple):
    op: str
    arg: Any
    depth: int  # of the stack afterwards; comparable within one expression


_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_FILLERS = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "POP_TOP", "PUSH_NULL")


def _steps(code: CodeType) -> Iterator[_Step]:
    """The instructions that compute something."""
    depth, depth_at = 0, dict[int, int]()
    for instruction in dis.get_instructions(code):
        op, arg = instruction.opname, instruction.argval
        effect = functools.partial(dis.stack_effect, instruction.opcode, instruction.arg)
        depth = depth_at.get(instruction.offset, depth)
        if instruction.opcode in _JUMPS:
            depth_at[arg] = depth + effect(jump=True)
        depth += effect(jump=False)
        if op.count("FAST") == 2:  # from Python 3.13, two instructions in one
            yield _Step(op.partition("_")[0] + "_FAST", arg[0], depth - 1)
            yield _Step("STORE_FAST" if op.endswith("STORE_FAST") else "LOAD_FAST", arg[1], depth)
        elif op not in _FILLERS and instruction.opcode not in _JUMPS:
            yield _Step("BINARY_SUBSCR" if instruction.argrepr == "[]" else op, arg, depth)


def _use(before: list[_Step], after: list[_Step]) -> Use:
    """Of one load of `kwargs`, from the steps around it."""
    match before[-1:], after:
        case _, [
            _Step("LOAD_ATTR" | "LOAD_METHOD", "pop" | "get"),
            _Step("LOAD_CONST", str(key), depth),
            *rest,
        ]:
            # The string is the whole argument if nothing takes it off the stack before the call.
            return key if next(step for step in rest if step.depth <= depth).depth < depth else ANY
        case _, [_Step("LOAD_CONST", str(key)), _Step(op), *_] if op.endswith("_SUBSCR"):
            return key
        case [_Step("LOAD_CONST", str(key))], [_Step("CONTAINS_OP"), *_]:
            return key
        case _, [_Step("DICT_MERGE", _, depth), *_]:
            # The callee lies under the tuple of positional arguments and the dict of keywords.
            end = max((at for at, step in enumerate(before) if step.depth <= depth - 2), default=0)
            return _call(before[: end + 1])
    return ANY


def _call(steps: list[_Step]) -> Call:
    """From the steps that end by loading the callee."""
    match steps:
        case [*_, _Step("LOAD_SUPER_ATTR", method)]:
            return Call(SUPER, method)
        case [*earlier, _Step(op, holder), _Step("LOAD_ATTR", method)]:
            if op.startswith("CALL") and any(step.arg == "super" for step in earlier[-4:]):
                return Call(SUPER, method)
            is_variable = op.startswith(("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF"))
            return Call(holder if is_variable else "", method)
    return ANY


@functools.cache
def _bytecode_is_understood() -> bool:
    """Bytecode changes with each Python, so try the reader on a function whose uses are known."""
    sample = "def f(x, **k): k.pop('a', x), k['b'], 'c' in k, super().f(x, **k), B.f(x, y=x, **k)"
    return in_bytecode(compile(sample, "", "exec"), "k") == in_source(ast.parse(sample), "k")
