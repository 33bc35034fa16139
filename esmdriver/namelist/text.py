"""YAML as a tree of text that remembers where it was written. The schema, not YAML, gives scalars their types."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from esmdriver.errors import InputError
from esmdriver.namelist.relocation import directory_in, relocated

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

STORED_NAMES = ("namelist.yaml", "submitted.yaml")

_RIVALS = {"stop": "length", "length": "stop"}  # Giving one drops the other, where that was inherited.


@dataclass(frozen=True)
class Origin:
    label: str
    folder: Path  # What relative paths start from.


class Text(str):
    origin: Origin


class Section(dict[str, Any]):
    origin: Origin


def read(namelist: str | os.PathLike[str] | Mapping[str, Any], overrides: Iterable[str] = ()) -> Section:
    """The tree of a file or mapping, over those that it extends and under the `KEY=VALUE` overrides."""
    if isinstance(namelist, Mapping):
        tree = _extended(namelist if isinstance(namelist, Section) else from_mapping(namelist), ())
    else:
        tree = _read_file(Path(namelist), ())
    for override in overrides:
        _override(tree, override)
    return tree


def from_mapping(mapping: Mapping[str, Any], label: str = "the namelist") -> Section:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value if value is None else str(value)

    return parse(yaml.safe_dump(plain(mapping), sort_keys=False), label, Path.cwd(), lines=False)


def _read_file(path: Path, children: tuple[Path, ...]) -> Section:
    if path.resolve() in children or len(children) > MAX_DEPTH:
        raise InputError(f"{path} extends itself, or more than {MAX_DEPTH} other namelists.")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the namelist {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a namelist.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub("(?m)(^|[:,-])[ \xa0]+", lambda spaces: spaces[0].replace("\xa0", " "), text)
    tree = parse(text, str(path), path.absolute().parent)
    if not isinstance(tree, Section):
        raise InputError(f"{path} is not a namelist: it must hold sections such as 'run:'.")
    is_ours = any((path.parent / name).exists() for name in ("provenance.json", ".job.sh.generated"))
    if path.name in STORED_NAMES and is_ours:
        _follow_move(tree, os.path.abspath(path.parent))
    return _extended(tree, (*children, path.resolve()))


def _follow_move(tree: Section, folder: str) -> None:
    """The namelist in a run's directory is of that directory, wherever it has been copied or moved to."""
    old = directory_in(tree)

    def visit(node: Any) -> Any:
        if isinstance(node, Text):
            return _located(Text(relocated(str(node), str(old), folder)), node.origin)
        for key in list(node) if isinstance(node, Section) else range(len(node or ())):
            node[key] = visit(node[key])
        return node

    if isinstance(old, str) and os.path.isabs(old):
        visit(tree)


def _extended(tree: Section, children: tuple[Path, ...]) -> Section:
    parent = tree.pop("extends", None)
    if parent is not None and not isinstance(parent, Text):
        raise InputError(f"{tree.origin.label}: 'extends' takes the path of one namelist.")
    return (
        tree
        if parent is None
        else _merge(_read_file(parent.origin.folder / os.path.expanduser(parent), children), tree)
    )


def _merge(base: Any, over: Any) -> Any:
    """Mappings merge, unless they name different types. Anything else replaces."""
    if not isinstance(base, Section) or not isinstance(over, Section):
        return over
    kind = base.get("type", "replay" if "path" in base else None)
    if kind and over.get("type", kind) != kind:
        return over
    for key, value in over.items():
        if value is not None and key in _RIVALS and _RIVALS[key] not in over:
            base.pop(_RIVALS[key], None)
        base[key] = _merge(base.get(key), value)
    return base


def _override(tree: Any, override: str) -> None:
    keys, equals, text = override.partition("=")
    if not equals or not keys:
        raise InputError(f"--set takes KEY=VALUE, such as ensemble.members=5, not '{override}'.")
    origin = Origin(f"--set {keys}", Path.cwd())
    value = parse(text, origin.label, origin.folder, lines=False)
    path = keys.strip().split(".")
    while len(path) > 1 and isinstance(child := _child(tree, path[0], origin), Section | list):
        tree, path = child, path[1:]
    for key in reversed(path[1:] if isinstance(tree, list) else path):
        value = _located(Section({_located(Text(key), origin): value}), origin)
    if isinstance(tree, list):
        tree[int(path[0])] = _merge(_child(tree, path[0], origin), value)
    elif (merged := _merge(tree, value)) is not tree:
        tree.clear()
        tree.update(merged)


def _child(tree: Any, key: str, origin: Origin) -> Any:
    if not isinstance(tree, list):
        return tree.get(key)
    if not key.isdecimal() or int(key) >= len(tree):
        raise InputError(f"{origin.label}: '{key}' is not a position in a list of {len(tree)}, counted from 0.")
    return tree[int(key)]


def _located(value: Any, origin: Origin) -> Any:
    value.origin = origin
    return value


def parse(content: str, label: str, folder: Path, lines: bool = True) -> Any:
    budget = MAX_VALUES

    def build(node: yaml.Node, depth: int) -> Any:
        nonlocal budget
        origin = Origin(f"{label}, line {node.start_mark.line + 1}" if lines else label, folder)
        budget -= 1
        if depth > MAX_DEPTH or budget < 0:
            raise InputError(f"{origin.label}: a namelist may hold {MAX_VALUES:,} values, nested {MAX_DEPTH} deep.")
        if isinstance(node, yaml.ScalarNode):
            empty = not node.style and node.value in ("", "~", "null")
            return None if empty else _located(Text(node.value), origin)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1) for item in node.value]
        section = _located(Section(), origin)
        for key, value in ((build(key, depth + 1), build(value, depth + 1)) for key, value in node.value):
            if not isinstance(key, Text):
                raise InputError(f"{origin.label}: a key must be a name.")
            if key in section:
                raise InputError(f"{key.origin.label}: the key '{key}' is given twice. Keep one.")
            section[key] = value
        anchors = section.pop("<<", [])
        for anchor in anchors if isinstance(anchors, list) else [anchors]:
            if not isinstance(anchor, Section):
                raise InputError(f"{origin.label}: '<<' merges mappings only.")
            section.update({key: value for key, value in anchor.items() if key not in section})
        return section

    try:
        root = yaml.compose(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if lines and error.problem_mark else ""
        cure = " Indent with spaces, not tabs." * ("'\\t'" in str(error.problem))
        raise InputError(f"{label}{line}: this is not valid YAML: {error.problem}.{cure}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{label} is not plain text: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise InputError(f"{label}: a namelist may be nested {MAX_DEPTH} deep.") from None
    return None if root is None else build(root, 0)
