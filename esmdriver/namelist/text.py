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

_ALTERNATIVES = {"stop": "length", "length": "stop"}  # Giving one drops the other, where that was inherited.


@dataclass(frozen=True)
class Origin:
    """Where a value was written."""

    label: str  # For messages, such as a file and a line.
    folder: Path  # What relative paths start from.


class Text(str):
    """A key or a scalar as it was written, with its origin."""

    origin: Origin
    location: str | None = None  # Once a schema has taken it for a path, the absolute one.


class Section(dict[str, Any]):
    """A mapping, with its origin."""

    origin: Origin


def read(namelist: str | os.PathLike[str] | Mapping[str, Any], overrides: Iterable[str] = ()) -> Section:
    """Returns the tree of a file or mapping, merged over those that it extends and under `KEY=VALUE` overrides."""
    if isinstance(namelist, Mapping):
        section = namelist if isinstance(namelist, Section) else from_mapping(namelist)
        tree = _extended(section, children=())
    else:
        tree = _read_file(Path(namelist), children=())
    for override in overrides:
        _override(tree, override)
    return tree


def from_mapping(mapping: Mapping[str, Any], label: str = "the namelist") -> Section:
    """Returns the tree of a Python mapping, as if it had been written in a file in the working directory."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1:  # Such as numpy's.
            return [plain(item) for item in value]
        return value if value is None else str(value)

    return parse(yaml.safe_dump(plain(mapping), sort_keys=False), label, Path.cwd(), lines=False)


def _read_file(path: Path, children: tuple[Path, ...]) -> Section:
    """Returns a file's tree, merged over those that it extends. `children` are the files that extend it."""
    if path.resolve() in children or len(children) > MAX_DEPTH:
        raise InputError(f"{path} extends itself, or more than {MAX_DEPTH} other namelists.")
    tree = parse(_read_text(path), str(path), path.absolute().parent)
    if not isinstance(tree, Section):
        raise InputError(f"{path} is not a namelist: it must hold sections such as 'run:'.")
    is_in_our_directory = any((path.parent / name).exists() for name in ("provenance.json", ".job.sh.generated"))
    if path.name in STORED_NAMES and is_in_our_directory:
        _follow_move(tree, os.path.abspath(path.parent))
    return _extended(tree, (*children, path.resolve()))


def _read_text(path: Path) -> str:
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
    return re.sub("(?m)(^|[:,-])[ \xa0]+", lambda spaces: spaces[0].replace("\xa0", " "), text)


def _follow_move(tree: Section, folder: str) -> None:
    """Updates the paths in a stored namelist, which is of its directory wherever that has been copied or moved."""
    old = directory_in(tree)

    def visit(node: Any) -> Any:
        if isinstance(node, Text):
            return _with_origin(Text(relocated(str(node), str(old), folder)), node.origin)
        keys = list(node) if isinstance(node, Section) else range(len(node or ()))
        for key in keys:
            node[key] = visit(node[key])
        return node

    if isinstance(old, str) and os.path.isabs(old):
        visit(tree)


def _extended(tree: Section, children: tuple[Path, ...]) -> Section:
    parent = tree.pop("extends", None)
    if parent is None:
        return tree
    if not isinstance(parent, Text):
        raise InputError(f"{tree.origin.label}: 'extends' takes the path of one namelist.")
    base = _read_file(parent.origin.folder / os.path.expanduser(parent), children)
    return _merge(base, tree)


def _merge(base: Any, over: Any) -> Any:
    """Mappings merge, unless they name different types. Anything else replaces."""
    if not isinstance(base, Section) or not isinstance(over, Section):
        return over
    kind = base.get("type", "replay" if "path" in base else None)
    if kind and over.get("type", kind) != kind:
        return over
    for key, value in over.items():
        if value is not None and key in _ALTERNATIVES and _ALTERNATIVES[key] not in over:
            base.pop(_ALTERNATIVES[key], None)
        base[key] = _merge(base.get(key), value)
    return base


def _override(tree: Any, override: str) -> None:
    keys, equals, text = override.partition("=")
    if not equals or not keys:
        raise InputError(f"--set takes KEY=VALUE, such as ensemble.members=5, not '{override}'.")
    origin = Origin(f"--set {keys}", Path.cwd())
    set_key(tree, keys, parse(text, origin.label, origin.folder, lines=False), origin)


def set_key(tree: Any, keys: str, value: Any, origin: Origin) -> None:
    """Gives a key such as `edits.0.scale` a value. A mapping is merged with the one that is there."""
    path = keys.strip().split(".")

    # Go down as far as the tree has sections, and wrap the value in the keys that are left.
    while len(path) > 1:
        child = _child(tree, path[0], origin)
        if not isinstance(child, Section | list):
            break
        tree = child
        path = path[1:]
    new_keys = path[1:] if isinstance(tree, list) else path
    for key in reversed(new_keys):
        value = _with_origin(Section({_with_origin(Text(key), origin): value}), origin)

    if isinstance(tree, list):
        tree[int(path[0])] = _merge(_child(tree, path[0], origin), value)
        return
    merged = _merge(tree, value)
    if merged is not tree:
        tree.clear()
        tree.update(merged)


def copy_of(node: Any, only: str | None = None) -> Any:
    """Returns a tree that can be changed without changing this one. With `only`, it has no other section."""
    if isinstance(node, Section):
        kept = {key: copy_of(value) for key, value in node.items() if only in (None, key)}
        return _with_origin(Section(kept), node.origin)
    return [copy_of(item) for item in node] if isinstance(node, list) else node


def as_written(node: Any) -> Any:
    """Returns a validated tree as plain data, with absolute paths."""
    if isinstance(node, Mapping):
        return {str(key): as_written(value) for key, value in node.items()}
    if isinstance(node, list):
        return [as_written(item) for item in node]
    return node.location or str(node) if isinstance(node, Text) else node


def _child(tree: Any, key: str, origin: Origin) -> Any:
    if not isinstance(tree, list):
        return tree.get(key)
    if not key.isdecimal() or int(key) >= len(tree):
        raise InputError(f"{origin.label}: '{key}' is not a position in a list of {len(tree)}, counted from 0.")
    return tree[int(key)]


def _with_origin(value: Any, origin: Origin) -> Any:
    value.origin = origin
    return value


def parse(content: str, label: str, folder: Path, lines: bool = True) -> Any:
    """Returns YAML as sections, lists, texts and None. Their origins have `label`, and with `lines` the line too."""

    try:
        root = yaml.compose(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if lines and error.problem_mark else ""
        cure = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{label}{line}: this is not valid YAML: {error.problem}.{cure}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{label} is not plain text: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise InputError(f"{label}: a namelist may be nested {MAX_DEPTH} deep.") from None
    return None if root is None else _TreeBuilder(label, folder, lines).build(root, depth=0)


@dataclass
class _TreeBuilder:
    """Turns YAML's nodes into a tree. It counts the values, since anchors can multiply them without limit."""

    label: str
    folder: Path
    lines: bool
    values: int = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        label = f"{self.label}, line {node.start_mark.line + 1}" if self.lines else self.label
        origin = Origin(label, self.folder)
        self.values += 1
        if depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise InputError(f"{label}: a namelist may hold {MAX_VALUES:,} values, nested {MAX_DEPTH} deep.")
        if isinstance(node, yaml.ScalarNode):
            is_null = not node.style and node.value in ("", "~", "null")
            return None if is_null else _with_origin(Text(node.value), origin)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return self._build_section(node, origin, depth)

    def _build_section(self, node: yaml.Node, origin: Origin, depth: int) -> Section:
        section = _with_origin(Section(), origin)
        for key_node, value_node in node.value:
            key = self.build(key_node, depth + 1)
            value = self.build(value_node, depth + 1)
            if not isinstance(key, Text):
                raise InputError(f"{origin.label}: a key must be a name.")
            if key in section:
                raise InputError(f"{key.origin.label}: the key '{key}' is given twice. Keep one.")
            section[key] = value

        anchors = section.pop("<<", [])
        if not isinstance(anchors, list):
            anchors = [anchors]
        for anchor in anchors:
            if not isinstance(anchor, Section):
                raise InputError(f"{origin.label}: '<<' merges mappings only.")
            for key, value in anchor.items():
                section.setdefault(key, value)
        return section
