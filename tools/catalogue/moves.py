"""Finds the definitions that moved, release by release. A later release never undoes a finding."""

from collections import defaultdict

from compat._registry.catalogue.parameters import Shape, is_same_object, likeness
from compat._registry.catalogue.queries import Catalogue
from compat._registry.catalogue.records import DEFINITIONS, name_of


def find_moves(catalogue: Catalogue, snapshots):
    """Return `(old key, new key)` for each definition that moved."""
    moves = []
    gone = defaultdict(dict)  # by name, the last release of each key that has no successor yet
    for release in range(1, len(snapshots)):
        before, after = snapshots[release - 1], snapshots[release]
        was, now = _definitions(before), _definitions(after)
        for key in was - now:
            gone[name_of(key)][key] = release - 1
        for key in now - was:
            gone[name_of(key)].pop(key, None)
        if arrived := now - was:
            moves += _match(catalogue, release, gone, arrived, before.keys() & after.keys())
    return sorted({move for move in moves if move[::-1] not in moves or move[0] < move[1]})


def _match(catalogue, release, gone, arrived, shared_keys):
    """Pair old and new keys by four kinds of evidence, strongest first. Updates `gone`."""
    moves = []

    def accept(old, new):
        moves.append((old, new))
        del gone[name_of(old)][old]
        arrived.remove(new)

    for old, new in sorted(_redirections(catalogue, shared_keys, release)):
        is_move = old in gone[name_of(old)] and new in arrived
        if is_move and _may_follow(catalogue, old, new, release):
            accept(old, new)
    for new in sorted(arrived):
        if old := _look_alike(catalogue, new, release, gone[name_of(new)]):
            accept(old, new)
    for new in sorted(arrived):
        moves += [(old, new) for old in _shims_of(catalogue, new, release)]
    routes = {tuple(key.partition(":")[0] for key in move) for move in moves}
    for new in sorted(arrived):
        if old := _moved_with_neighbors(catalogue, new, release, gone[name_of(new)], routes):
            accept(old, new)
    return moves


def _shims_of(catalogue, new, release):
    """An older class of the same name, whose members have all gone to the new one."""
    for old in catalogue.namesakes(new):
        before, now = catalogue.shape(old, release - 1), catalogue.shape(old, release)
        is_hollowed = before.parts and now == Shape("class", frozenset())
        if is_hollowed and is_same_object(
            before, catalogue.shape(new, release), name_is_unique=True
        ):
            yield old


def _moved_with_neighbors(catalogue, new, release, gone, routes):
    """A class or function that left one module for another together with its neighbors."""
    kind = catalogue.kind(new, release)
    olds = [
        old
        for old, last in gone.items()
        if (old.partition(":")[0], new.partition(":")[0]) in routes
        and last == release - 1
        and catalogue.kind(old, last) == kind != "value"
    ]
    return olds[0] if len(olds) == 1 else None


def _definitions(snapshot):
    """The keys of top-level definitions. Members move with their class."""
    return {
        key
        for key, fact in snapshot.items()
        if fact.kind in DEFINITIONS and "." not in key.partition(":")[2]
    }


def _redirections(catalogue, keys, release):
    """Pairs of definitions that one path led to before and after, as when upstream re-exports."""
    pairs = ([catalogue.definition(key, at) for at in (release - 1, release)] for key in keys)
    return {(old, new) for old, new in pairs if old != new}


def _may_follow(catalogue, old, new, release):
    """A move is followed whatever else changed, a rename only if calls stay the same."""
    if name_of(old) == name_of(new):
        return True
    if catalogue.kind(old, release - 1) != catalogue.kind(new, release):
        return False
    first, second = catalogue.parameters(old, release - 1), catalogue.parameters(new, release)
    is_alike = likeness(catalogue.shape(old, release - 1), catalogue.shape(new, release)) >= 0.5
    # Upstream also points a retired name at a more general thing, which is no rename.
    is_hooked = second is not None and second.more_positional and second.more_keywords
    return is_alike and (not (first and second) or is_hooked or first.is_called_like(second))


def _look_alike(catalogue, new, release, gone):
    """The one vanished definition of that name which the new one, and no other, resembles."""
    if not gone:
        return None
    namesakes = catalogue.namesakes(new)
    so_far = [catalogue.defined_in(key) & ((2 << release) - 1) for key in namesakes]
    is_unique = not any(a & b for at, a in enumerate(so_far) for b in so_far[:at])

    def match(old, key):
        shapes = catalogue.shape(old, gone[old]), catalogue.shape(key, release)
        return is_same_object(*shapes, name_is_unique=is_unique)

    olds = [old for old in gone if old in namesakes and match(old, new)]
    if len(olds) != 1:
        return None
    rivals = [key for key in namesakes if match(olds[0], key)]
    return olds[0] if rivals == [new] else None
