"""`init`: the example namelists that ship with the package. The first line of each says what it is."""

import re
from importlib import resources
from pathlib import Path

from esmdriver.errors import InputError, suggest


def _paths() -> dict[str, Path]:
    folder = Path(str(resources.files("esmdriver.examples")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def examples() -> dict[str, str]:
    """Returns each example's name, with what it is."""
    return {name: path.read_text("utf-8").splitlines()[0].lstrip("# ") for name, path in _paths().items()}


def example_path(name: str) -> Path:
    """Returns the file of an example."""
    if name not in _paths():
        raise InputError(f"There is no example '{name}'. {suggest(name, _paths())}")
    return _paths()[name]


def _family(name: str) -> list[str]:
    """An example, and all the others that it names."""
    names = [name]
    for own in names:
        others = re.findall(r"([\w-]+)\.yaml", example_path(own).read_text("utf-8"))
        names += [other for other in dict.fromkeys(others) if other in _paths() and other not in names]
    return names


def copy_example(name: str, directory: Path) -> list[Path]:
    """Copies an example and those that it names into a directory, and returns the paths that it wrote.

    The example comes first. Another that is already there is the user's, and stays.
    """
    target, *relatives = (directory / f"{own}.yaml" for own in _family(name))
    try:
        if target.exists() and target.read_bytes() != example_path(name).read_bytes():
            raise InputError(f"{target} exists, and differs from the example. Move it, or name another directory.")
        directory.mkdir(parents=True, exist_ok=True)
        paths = [target, *(path for path in relatives if not path.exists())]
        for path in paths:
            path.write_bytes(example_path(path.stem).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from None
    return paths
