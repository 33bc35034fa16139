"""`fetch`: downloads what a namelist needs from the hub, so that it can run with no network."""

from collections.abc import Iterable

from rich.filesize import decimal

from esmdriver import hub, registry
from esmdriver.namelist import text, training
from esmdriver.namelist.schema import Namelist, SweepSettings, load
from esmdriver.namelist.values import ComponentSettings, Settings
from esmdriver.runtime.downloads import commits_of_run, kept_commits, remote_inputs, values_in


def fetch(namelist: Namelist, overrides: Iterable[str] = ()) -> list[str]:
    """Downloads the weights and data that a run, a campaign or a training takes from the Hugging Face hub.

    `namelist` and `overrides` are as for `run`. Work that has begun gets the commits that it began with. Returns a line
    about each thing, with its size and its commit. Raises `InputError` for anything that cannot be had.
    """
    tree = text.read(namelist, overrides)
    namelists: list[Settings]
    if "run" in tree or "components" in tree:
        settings = load(tree)
        namelists = list(settings.points.values()) if isinstance(settings, SweepSettings) else [settings]
        commits = commits_of_run(settings)
    else:
        of_training = training.load(tree)
        namelists = [of_training]
        commits = kept_commits(of_training.train.directory) if of_training.train else {}

    with hub.keeping(commits):
        components = {repr(value): value for value in values_in(namelists) if _fetches_for_itself(value)}
        packages = {folder for component in components.values() for folder in _folders_named_by(component)}
        locations = dict.fromkeys(location for own in namelists for location in remote_inputs(own))
        lines = [_download(location) for location in locations if location not in packages]
        for component in components.values():
            lines += registry.component_class(component.type).fetch(component)
    return list(dict.fromkeys(lines)) or ["The namelist needs nothing from the hub."]


def _download(location: str) -> str:
    """Downloads a file, a folder or all that a glob matches, and returns a line about that."""
    if not hub.is_on_hub(location):
        return f"{location}: not fetched. It is not on the hub, and is read over the network."
    paths = [hub.local_path(found) for found in hub.matches(location)]
    files = {file for path in paths for file in (path, *path.rglob("*")) if file.is_file()}
    size = decimal(sum(file.stat().st_size for file in files))
    amount = size if len(files) == 1 else f"{len(files):,} files, {size}"
    return f"{location}: {amount}, commit {hub.commit_of(location)}"


def _fetches_for_itself(section: object) -> bool:
    """Returns whether a section is of a component that downloads what the namelist does not show."""
    if not isinstance(section, ComponentSettings):
        return False
    component = registry.component_class(section.type)
    return isinstance(section, component.Settings) and hasattr(component, "fetch")  # A training's `model` is neither.


def _folders_named_by(component: ComponentSettings) -> list[str]:
    """Returns the folders on the hub among a component's own keys. It may need only a few of their files."""
    return [value for _, value in component if isinstance(value, str) and hub.is_on_hub(value) and hub.is_folder(value)]
