"""What a namelist may add to a run that has begun: streams, and members where they are independent."""

from collections.abc import Mapping
from typing import Any

from esmdriver.errors import InputError
from esmdriver.rundir import restart
from esmdriver.rundir.directory import RunDirectory


def added_keys(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Returns the keys under which a resolved namelist only adds to an earlier one."""
    keys = [
        f"{section}.{name}"
        for section in ("history", "diagnostics")
        for name in now[section]
        if name not in before.get(section, {})
    ]
    members = before["ensemble"]["members"]
    if now["ensemble"]["members"] > members:
        keys.append("ensemble.members")
        if members == 1:  # One member has no spread, so its default statistics differ.
            of_one = [name for name, stream in before["history"].items() if stream.get("statistics") == ["mean"]]
            keys += [f"history.{name}.statistics" for name in of_one]
    return keys


def require_repeatable(directory: RunDirectory, keys: list[str]) -> None:
    """Refuses additions to a run that its namelist would not give again."""
    legs = directory.provenance["legs"]
    if "ensemble.members" in keys and any(leg.get("coupled") for leg in legs):
        raise InputError(
            f"The members of the run in {directory.path} affect each other, so none can be added. "
            "Run the larger ensemble in a new directory."
        )
    require_not_set(directory, f"{keys[0]} cannot be added")


def require_not_set(directory: RunDirectory, consequence: str) -> None:
    """Refuses a run whose state a script has changed."""
    known = [leg.get("forcing_read", {}) for leg in directory.provenance.get("legs", [])]
    for facts in (restart.latest_facts(directory.path / "restart"), *known):
        for field, (first, _) in facts.get("set_from_python", {}).items():
            raise InputError(
                f"A script has set {field} of the run in {directory.path}, at {first}, so its namelist alone does not "
                f"repeat it, and {consequence}. Use a new directory."
            )
