"""Keeps a bare name's meaning when a new release gives that name to a second object."""

from compat._registry.names import bare_paths


def new_pins(before, after):
    """The former path of each name that was unambiguous in the catalogues before, and changed."""
    pins = {}
    for name in sorted({name for catalogue in before for name in catalogue.keys_by_name}):
        old, new = bare_paths(name, before), bare_paths(name, after)
        if len(old) == 1 and old != new and not is_one_object(old + new, after):
            pins[name] = old[0]
    return pins


def is_one_object(paths, catalogues):
    lineages = set()
    for path in paths:
        catalogue = next(known for known in catalogues if path.startswith(f"{known.package}."))
        keys = (catalogue.follow(path, at) for at in range(catalogue.releases.newest, -1, -1))
        lineages.add(catalogue.lineage(next(filter(None, keys), path)))
    return len(lineages) == 1
