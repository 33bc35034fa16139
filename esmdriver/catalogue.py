"""The example namelists that ship with the package. The first line of each says what it is."""

from importlib import resources
from pathlib import Path

from esmdriver.errors import InputError, suggest


def _paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(resources.files("esmdriver.examples"))).glob("*.yaml"))}


def examples() -> dict[str, str]:
    return {name: path.read_text("utf-8").splitlines()[0].lstrip("# ") for name, path in _paths().items()}


def example_path(name: str) -> Path:
    if name not in _paths():
        raise InputError(f"There is no example '{name}'. {suggest(name, _paths())}")
    return _paths()[name]


def copy_example(name: str, directory: Path) -> Path:
    content, target = example_path(name).read_bytes(), directory / f"{name}.yaml"
    try:
        if target.exists() and target.read_bytes() != content:
            raise InputError(f"{target} exists, and differs from the example. Move it, or name another directory.")
        directory.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from None
    return target
