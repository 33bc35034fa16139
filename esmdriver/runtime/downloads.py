"""What a piece of work takes from the hub, and the commits that all its legs and processes keep to."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from esmdriver import hub
from esmdriver.errors import InputError
from esmdriver.files import is_url
from esmdriver.namelist.output import StreamSettings
from esmdriver.namelist.schema import CampaignSettings, CaseSettings, SweepSettings
from esmdriver.namelist.stored import read_provenance
from esmdriver.namelist.values import Settings
from esmdriver.parallel.communicator import Communicator

# The keys whose text may look like a URL, and is not that of an input.
_NOT_INPUTS = ("compute", "about", "description", "storage")


def remote_inputs(settings: Settings) -> list[str]:
    """Returns each URL, and each name on the hub, that a namelist or a section of one reads from."""
    return list(dict.fromkeys(value for value in values_in(settings) if isinstance(value, str) and is_url(value)))


def values_in(value: Any) -> Iterator[Any]:
    """Yields a section of a namelist, and each section and value within it that may say what is read."""
    yield value
    parts: Iterable[Any] = []
    if isinstance(value, Settings):
        skipped = (*_NOT_INPUTS, "path") if isinstance(value, StreamSettings) else _NOT_INPUTS
        parts = [part for key, part in value if key not in skipped]
    elif isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    for part in parts:
        yield from values_in(part)


def kept_commits(directory: str, control: str | None = None) -> hub.Commits:
    """Returns the commits that the work in a directory has begun with. A branch also has those of its `control`."""
    commits: hub.Commits = {}
    for path in filter(None, (control, directory)):
        commits |= read_provenance(Path(path)).get("commits", {})
    return commits


def commits_of_run(settings: CaseSettings | CampaignSettings | SweepSettings) -> hub.Commits:
    """Returns the commits that a run, a campaign or a sweep has begun with, or that a new branch inherits."""
    branch = getattr(settings.run, "branch", None)
    return kept_commits(settings.run.directory, branch.control if branch else None)


def shared_commits(settings: Settings, kept: hub.Commits, communicator: Communicator) -> hub.Commits:
    """Returns the same commits in every process. Before new work, the root looks them up and downloads the files.

    The others then find the files in the cache, even on a file system whose locks do not reach from node to node.
    A folder is left to the component that names it, which may need only a part.
    """
    locations = [location for location in remote_inputs(settings) if hub.is_on_hub(location)]
    commits = dict(kept)
    if communicator.size == 1 or not locations:
        return commits
    with communicator.together(), hub.keeping(commits):
        if communicator.is_root and not kept:
            for location in (found for pattern in locations for found in hub.matches(pattern)):
                if not hub.is_folder(location):
                    hub.local_path(location)
    return communicator.broadcast(commits)


def require_same_commits(commits: hub.Commits, communicator: Communicator) -> None:
    """Refuses processes that disagree on a revision that each has looked up, such as one that only a card names."""
    for theirs in communicator.all_gather(commits):
        for revision, commit in theirs.items():
            if commits.setdefault(revision, commit) != commit:
                raise InputError(f"{revision} is another commit in some of the processes. Run the same command again.")
