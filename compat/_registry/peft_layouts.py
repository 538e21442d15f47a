"""Which releases of PEFT read an experts' weight with its inputs and outputs exchanged."""

from packaging.version import Version

from compat._environment.distributions import parse_version

# The first release that is right for both orientations.
RIGHT_SINCE = "0.19.1"


def exchanges_expert_axes(peft_version: object, is_transposed: bool) -> bool | None:
    """For the `peft_version` of an adapter's config. None where that cannot tell."""
    if (
        peft_version is None
    ):  # PEFT 0.17, which is right only for transposed experts, or another tool
        return False if is_transposed else None
    version = parse_version(str(peft_version).partition("@")[0])
    if version is None or (
        version.is_prerelease and Version("0.18.1") < version < Version(RIGHT_SINCE)
    ):
        return None
    if version >= Version(RIGHT_SINCE):
        return False
    return version >= Version("0.19.0") or not is_transposed
