"""The interpreter's state: the environment at one line, inside a scope, inside a module."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from compat._check.values import (
    ANY,
    VENDOR,
    Class,
    Constant,
    Function,
    Gates,
    Imported,
    Installs,
    InstallSpace,
    Options,
    UnknownVersion,
    Upstream,
    Value,
    fold,
    is_mutable_flag,
    truthiness,
    union,
)
from compat._registry.catalogue.records import is_left_out

# Stands for the line of a gate that we cannot evaluate. A failure behind it is only a warning.
UNKNOWN_GATE = 0


class Failure(NamedTuple):
    """A use of upstream that fails on some installs."""

    kind: str  # a diagnostic's kind, or "ignored" for a keyword that is silently dropped
    error: str  # the exception's name
    path: str
    node: ast.AST
    reached_on: Installs
    installs: Installs = 0  # on which it fails
    argument: str = ""  # the keyword, or what is wrong with the arguments
    statement: ast.stmt | None = None
    gate: int | None = None
    options: Options = frozenset()
    needs_rocm: bool = False  # the vendor decides it, and not the release
    is_typo: bool = False  # no release has the name

    @property
    def package(self) -> str:
        return self.path.partition(".")[0]


class Note(NamedTuple):
    """A diagnostic that is about no release in particular, and so is already worded."""

    kind: str
    node: ast.AST
    statement: ast.stmt | None
    message: str
    replacement: str


class Summary(NamedTuple):
    """The effect of calling one of the project's functions."""

    result: Value
    returns_on: Installs
    gates: Gates  # those that every return has passed
    failures: list[Failure]
    rejected: set[tuple[Options, int]]  # as in Scope
    attributes: dict[str, Value]  # what it stores on `self`


class Condition(NamedTuple):
    """The installs on which a test can be true, and those on which it can be false."""

    true: Installs
    false: Installs
    gates: Gates


@dataclass
class Environment:
    """What is known at one point of the code."""

    reachable: Installs
    names: dict[str, Value]
    gates: Gates = field(default_factory=dict)
    options: Options = frozenset()
    # Tests that cannot all be true on some installs, as `a` on old ones after `if a and is_old`.
    ruled_out: tuple[tuple[frozenset[str], Installs], ...] = ()

    def branch(
        self, reachable: Installs, gates: Gates | None = None, options: Options = frozenset()
    ) -> "Environment":
        gates = add_gates(self.gates, gates) if gates else self.gates
        options |= self.options
        return Environment(reachable, dict(self.names), gates, options, self.ruled_out)

    def copy(self) -> "Environment":
        return self.branch(self.reachable)


def add_gates(gates: Gates, later: Gates) -> Gates:
    """A later gate replaces an earlier one on the same package, unless that one is unknown."""
    return gates | later | {name: line for name, line in gates.items() if line == UNKNOWN_GATE}


def join(space: InstallSpace, before: Environment, *branches: Environment) -> Environment:
    """The environment where branches that split at `before` meet. It consumes the branches."""
    alive = [branch for branch in branches if branch.reachable]
    if len(alive) < 2:
        only = alive[0] if alive else before.branch(0, branches[0].gates if branches else None)
        return replace(only, options=before.options)
    first, *others = alive
    names, reachable = first.names, first.reachable
    for other in others:
        changed = [name for name, value in other.names.items() if names.get(name) is not value]
        for name in (*changed, *(names.keys() - other.names.keys())):
            ours = space.restrict(names.get(name, {}), reachable)
            names[name] = union((ours, space.restrict(other.names.get(name, {}), other.reachable)))
        reachable |= other.reachable
    shared = (fact for fact in first.ruled_out if all(fact in env.ruled_out for env in others))
    return Environment(reachable, names, before.gates, before.options, tuple(shared))


@dataclass
class Handler:
    """An `except` clause, or a context manager that swallows errors."""

    errors: set[str]
    entries: list[Environment] = field(default_factory=list)  # one for each error that lands here
    failures: list[Failure] = field(default_factory=list)
    expects_errors: bool = False  # as `pytest.raises` does
    guards_import: bool = False  # of a package that is checked

    def catches(self, error: str) -> bool:
        base = "ImportError" if error == "ModuleNotFoundError" else error
        return not self.errors.isdisjoint((error, base, "Exception", "BaseException"))


@dataclass(eq=False)
class Module:
    """What all scopes of one file share."""

    path: Path
    lines: list[str]
    space: InstallSpace
    # The two ways in which evaluating an expression starts the interpreter on other code.
    import_value: Callable[[Imported], Value | None]
    summarize: Callable[["Scope", Function, tuple[Hashable, ...]], Summary | None]
    relevant_words: frozenset[str]  # a function with one of these may reach upstream
    rebound: set[str]  # named by `global` or `nonlocal`
    own_packages: frozenset[str]  # those of upstream that an import finds in the project itself
    assignments: Counter[str] = field(default_factory=Counter)  # by name
    functions: list[Function] = field(default_factory=list)
    patched: dict[tuple[str, str], str] = field(default_factory=dict)  # paths, by (key, attribute)
    copied_from: dict[str, set[str]] = field(default_factory=dict)  # each name's options
    probed: set[str] = field(default_factory=set)  # the paths whose absence the file handles
    # The keywords that are passed to upstream behind a gate, by the gate's line.
    gated_keywords: dict[int, set[tuple[Upstream, str]]] = field(default_factory=dict)
    notes: set[Note] = field(default_factory=set)
    evaluates_annotations: bool = True


class Scope:
    """The state of interpreting one module body or function body."""

    def __init__(
        self,
        module: Module,
        env: Environment,
        parent: "Scope | None" = None,
        cls: Class | None = None,
        call_depth: int = 0,
    ) -> None:
        self.module, self.space, self.env = module, module.space, env
        self.parent = parent  # the enclosing scope
        self.cls = cls  # whose method this is, or is nested in
        self.call_depth = call_depth
        self.statement: ast.stmt | None = None  # the one being visited
        self.open_class: Class | None = None  # whose body is being visited
        self.handlers: list[Handler] = []  # the innermost is last
        self.returns: list[tuple[Value, Environment]] = []
        self.loop_exits: list[Environment] = []
        self.failures: list[Failure] = []  # that no handler caught
        # The bits of the releases that the code turns away under some options. Other code that
        # tests one of those options is trusted not to run on them.
        self.rejected: set[tuple[Options, int]] = set()
        self._entered_on = env.reachable

    def is_checked(self, path: str) -> bool:
        """Whether the catalog decides the dotted path: its package has a range, and is no copy."""
        package = path.partition(".")[0]
        if package == "megatron" and is_left_out(path):
            return False  # other projects add to this namespace
        return package in self.space.ranges and package not in self.module.own_packages

    # Values

    def value(self, atom: Hashable) -> Value:
        """The atom, on every install that gets here."""
        return {atom: self.env.reachable}

    def unknown(self) -> Value:
        return {ANY: self.env.reachable}

    def fold(self, function: Callable[..., Any], *operands: Value) -> Value:
        return fold(self.space, self.env.reachable, function, *map(self.follow_imports, operands))

    def follow_imports(self, value: Value) -> Value:
        """Replace the names imported from the project's other files with their values there."""
        for imported in [atom for atom in value if isinstance(atom, Imported)]:
            defined = self.module.import_value(imported) or {}
            if defined := self.space.restrict(defined, value[imported]):
                others = {atom: installs for atom, installs in value.items() if atom != imported}
                value = union((others, defined))
        return value

    def taint(self, value: Value) -> Value:
        """Make a constant that is chosen behind an unknown gate as unknown as the gate."""
        for package, line in self.env.gates.items():
            if line == UNKNOWN_GATE and all(isinstance(atom, Constant) for atom in value):
                return self.value(UnknownVersion(package))
        return value

    def summary(self, function: Function, arguments: tuple[Hashable, ...] = ()) -> Summary | None:
        return self.module.summarize(self, function, arguments)

    # Names

    def lookup(self, name: str) -> Value | None:
        """The name's value, or None for a built-in or a name that is not bound."""
        scope: Scope | None = self
        while scope and name not in scope.env.names:
            scope = scope.parent
        if scope is None:
            return None
        value = self.space.restrict(scope.env.names[name], self.env.reachable)
        is_outer_default = scope is not self and self.module.assignments[name] == 1
        if (is_outer_default and is_mutable_flag(value)) or name in self.module.rebound:
            value |= self.unknown()
        return value or self.unknown()

    def assign(self, name: str, value: Value) -> None:
        self.env.names[name] = self.taint(value)
        self.module.assignments[name] += 1
        self.forget_tests_of(name)

    def forget_tests_of(self, name: str) -> None:
        facts, word = self.env.ruled_out, rf"\b{name}\b"
        self.env.ruled_out = tuple(fact for fact in facts if not re.search(word, " ".join(fact[0])))

    # Reachability

    def condition(self, value: Value, line: int) -> Condition:
        """Split the reachable installs by the truth of a value that is tested on that line."""
        true, false, gates = 0, 0, {}
        for atom, installs in self.follow_imports(value).items():
            if isinstance(atom, UnknownVersion):
                gates[atom.version_of] = UNKNOWN_GATE
            elif isinstance(atom, Constant) and atom.version_of:
                gates.setdefault(atom.version_of, line)
            truth = truthiness(atom)
            true |= 0 if truth is False else installs
            false |= 0 if truth else installs
        reachable = self.env.reachable
        return Condition(self.space.meet(true, reachable), self.space.meet(false, reachable), gates)

    def assume(self, value: Value, line: int) -> Value:
        """Continue only where the value is true, as after an `assert`. Returns the value."""
        condition = self.condition(value, line)
        self.narrow(condition.true)
        self.env.gates = add_gates(self.env.gates, condition.gates)
        return value

    def narrow(self, installs: Installs) -> None:
        """Continue only on these installs: the code bails out on all others."""
        before, after = self.env.reachable, self.space.meet(self.env.reachable, installs)
        self.env.reachable = after
        if self.env.options and after and after != before:
            self.rejected.add((self.env.options, before & ~after))

    def bail_out(self) -> None:
        """End this path, as the code does by raising, skipping a test or returning False."""
        if options := self.env.options:
            for package in self.space.ranges:
                if self.space.choices(self.env.reachable ^ self._entered_on, package):
                    self.rejected.add((options, self.env.reachable & self.space.masks[package]))
        self.env.reachable = 0

    # Failures

    def handler_for(self, error: str) -> Handler | None:
        innermost_first = reversed(self.handlers)
        return next((handler for handler in innermost_first if handler.catches(error)), None)

    def fail(self, failure: Failure) -> None:
        """Send the failure to the innermost handler that catches it, or else record it."""
        installs = self.space.meet(failure.installs, self.env.reachable)
        if not installs:
            return
        package, gate = failure.package, self.env.gates.get(failure.package)
        failure = failure._replace(
            installs=installs,
            statement=failure.statement or self.statement,
            gate=failure.gate or gate,
            options=failure.options | self.env.options,
        )
        is_raised = failure.kind not in ("unsatisfied", "ignored", "patch")
        if is_raised and (handler := self.handler_for(failure.error)):
            handler.entries.append(self.env.branch(installs))
            handler.failures.append(failure)
            self.module.probed.add(failure.path)
            is_hidden = handler.catches("Exception") and not handler.expects_errors
            if is_hidden and failure.is_typo and failure.kind != "import":  # that is "unsatisfied"
                self.failures.append(failure)
            dimension = VENDOR if failure.needs_rocm else package
            others = ~self.space.choices(installs, dimension)
            self.env.reachable = self.space.only(self.env.reachable, dimension, others)
        elif gate == UNKNOWN_GATE:
            self.warn_of_unknown_gate(failure.node, failure.path)
        elif failure.is_typo or not self._is_rejected(failure):
            self.failures.append(failure)

    def _is_rejected(self, failure: Failure) -> bool:
        """Whether the code has refused one of the failure's options on all its releases."""
        mask, unexplained = self.space.masks[failure.package], failure.installs
        for options, releases in self.rejected:
            # A refusal of all releases that get here is not about releases.
            if options & failure.options and self.env.reachable & mask & ~releases:
                unexplained &= ~releases
        return not unexplained & mask

    def warn(self, node: ast.AST, message: str) -> None:
        """Note code that may fail, where we cannot tell."""
        advice = "Check it yourself, and add `# compat: ignore`."
        self.module.notes.add(Note("unchecked", node, self.statement, message, advice))

    def warn_of_unknown_gate(self, node: ast.AST, use: str) -> None:
        gate = "a version gate that cannot be evaluated"
        self.warn(node, f"{use} fails on some releases, and is behind {gate}.")


class Call(NamedTuple):
    """A call, with its arguments evaluated."""

    scope: Scope
    node: ast.Call
    arguments: list[Value]
    keywords: dict[str, Value]
    unpacked: list[Value]  # for each `**`, the keywords that it may bring
    receiver: Value | None = None  # of a method
    callee: Value | None = None
    package: str = ""  # that an idiom's name mentions, as `get_te_version` does

    def text(self, position: int, keyword: str = "") -> str | None:
        """The argument, if it is one known string."""
        match list(self.scope.follow_imports(self.argument(position, keyword) or {})):
            case [Constant(str(text))]:
                return text
        return None

    def argument(self, position: int, keyword: str) -> Value | None:
        if position < len(self.arguments):
            return self.arguments[position]
        return self.keywords.get(keyword) or None
