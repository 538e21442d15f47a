"""A package's releases in order. A set of them is an int, with one bit for each."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from packaging.specifiers import SpecifierSet
from packaging.version import Version


def indices(releases: int) -> Iterator[int]:
    return (index for index in range(releases.bit_length()) if releases >> index & 1)


def runs(releases: int) -> Iterator[tuple[int, int]]:
    """The first and last index of each unbroken stretch."""
    for _, stretch in groupby(enumerate(indices(releases)), lambda pair: pair[1] - pair[0]):
        members = [index for _, index in stretch]
        yield members[0], members[-1]


def closest(releases: int, index: int) -> int:
    """The member nearest to the index; of two, the later."""
    return min(indices(releases), key=lambda each: (abs(each - index), -each))


class Releases:
    def __init__(self, versions: Iterable[str]) -> None:
        self.versions = tuple(map(Version, versions))
        self.newest = len(self.versions) - 1
        self.all = (1 << len(self.versions)) - 1

    def matching(self, wanted: SpecifierSet) -> int:
        return sum(1 << index for index, each in enumerate(self.versions) if each in wanted)

    def most_like(self, version: Version | None) -> int:
        """The release that an install most likely resembles. A dev build counts as its release."""
        if version is None:
            return self.newest
        base = Version(version.base_version)
        not_later = sum(Version(each.base_version) <= base for each in self.versions)
        return max(not_later - 1, 0)

    def spell(self, releases: int) -> str:
        """Such as "2.1.0 to 2.8.0, 2.10.0"."""
        return ", ".join(
            " to ".join(str(self.versions[index]) for index in dict.fromkeys(run))
            for run in runs(releases)
        )
