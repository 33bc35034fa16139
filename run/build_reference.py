"""Writes the generated parts of the manual: docs/reference.md, docs/api.md and docs/namelist.schema.json.

The first and last come from the namelist's schema, and the second from the docstrings. A test fails when they are out
of date. With a folder as its argument, the script writes there instead.
"""

import ast
import dataclasses
import inspect
import json
import pkgutil
import re
import sys
import textwrap
from functools import cached_property
from pathlib import Path

from esmcomponents.external.card import Card
from esmdriver import registry
from esmdriver.clock import Duration
from esmdriver.namelist import editors
from esmdriver.namelist.period import CampaignRun
from esmdriver.namelist.regions import Region
from esmdriver.namelist.schema import CaseSettings
from esmdriver.namelist.sources import FileSettings
from esmdriver.namelist.training import TrainingSettings

KEYS_INTRODUCTION = """\
# Key reference

This page lists every key that a namelist can have. [The namelist](namelist.md) explains the syntax, and how to write
dates, durations, grids and paths.

<!-- Generated from the schema by run/build_reference.py. Do not edit. -->
"""
TYPE_WORDS = {
    "string": "text",
    "integer": "whole number",
    "boolean": "`true` or `false`",
    "object": "mapping",
    "component": "[a component](#components)",
    "source": "[a source](#any-source)",
    "recipe": "[a model to train](#models-to-train)",
}

API_INTRODUCTION = """\
# Python API

These are the functions and classes for use in scripts, notebooks and your own components.
[Commands](commands.md#from-python) has a short example, and [Write a component](plugins.md) has a longer one. The
names of types in the signatures are explained [at the end](#types).

<!-- Generated from the docstrings by run/build_reference.py. Do not edit. -->
"""
API_SECTIONS = {
    "Running": [
        "esmdriver.check",
        "esmdriver.commands.check.Summary",
        "esmdriver.fetch",
        "esmdriver.run",
        "esmdriver.simulate",
        "esmdriver.Simulation",
        "esmdriver.status",
        "esmdriver.prepare",
        "esmdriver.train",
        "esmdriver.register",
    ],
    "Reading results": [
        "esmdriver.open_run",
        "esmdriver.Run",
        "esmdriver.Campaign",
        "esmdriver.Sweep",
    ],
    "Analysing": [
        "esmdriver.compare",
        "esmdriver.score",
        "esmdriver.sensitivity",
        "esmdriver.report",
        "esmdriver.export",
    ],
    "Exceptions": [
        "esmdriver.RunError",
        "esmdriver.InputError",
        "esmdriver.Stopped",
        "esmdriver.errors.GoingBackWarning",
    ],
    "Writing a component": [
        "esmdriver.component.Model",
        "esmdriver.component.Spec",
        "esmdriver.component.Import",
        "esmdriver.component.Export",
        "esmdriver.component.Setup",
        "esmdriver.step.Step",
        "esmdriver.component.Source",
        "esmdriver.component.Series",
        "esmdriver.testing.check_component",
    ],
    "Helpers for components": [
        "esmdriver.namelist.values.ComponentSettings",
        "esmdriver.namelist.values.SourceSettings",
        "esmdriver.clock.Duration",
        "esmdriver.clock.Calendar",
        "esmdriver.grids.shapes.named_grid",
        "esmdriver.files.checksum",
        "esmcomponents.geography.sea",
    ],
}
API_TYPES = """\
## Types

| Name | What it is |
| --- | --- |
| `Namelist` | the path of a YAML file, or a dictionary with the same sections |
| `AnyPath` | a path, as a text or a `pathlib.Path` |
| `Regions` | one [region](namelist.md#regions) as a text, a list of them, or a dictionary from labels to regions |
| `Component` | a component as a namelist gives it: the name of a type, or a dictionary of its keys |
| `Tensor`, `Tensors` | a `torch.Tensor`, and a dictionary from names to tensors |
| `Depth` | the depths of the levels in metres, as a tuple, or None for a field that has no levels |
| `Grid` | a flat axis of `cells` cells, each with a centre and an area. `named_grid` makes one |
| `Field` | one of [the fields](namelist.md#fields), with its `name` and `units`. In settings, it is pydantic's |
| `Several[T]` | a list of `T`, which a namelist may write as its only item |
| `AnySource` | the settings of [any source](reference.md#any-source) |"""
SIGNATURE_WIDTH = 88


class KeyReference:
    """The page of namelist keys, with a table for each definition in the JSON Schema."""

    def __init__(self) -> None:
        self.names, self.definitions = editors.definitions(Card, Region, FileSettings, CampaignRun)
        self.headings = {self.names[Region]: "A region"}
        self.lines = [KEYS_INTRODUCTION]
        self.pending: list[str] = []  # Definitions that the current table links to, and that have no table yet.

    def text(self) -> str:
        """Returns the whole page as Markdown."""
        components = {name: registry.component_class(name) for name in registry.component_types()}
        recipes = {self.names[cls.Recipe]: name for name, cls in components.items() if hasattr(cls, "Recipe")}
        for recipe, name in recipes.items():
            self.headings[recipe] = f"Training `{name}`"

        case = self.names[CaseSettings]
        run = referenced_name(self.keys_of(case)["run"])
        self.add_table(case, "A run", path="", level=2)
        self.add_table(self.names[CampaignRun], "A campaign's `run`", path="run", level=3, omit=self.keys_of(run))
        self.add_table(self.names[Region], "A region", path="region", level=3)

        self.lines += ["## Components", "", "Each has a `type`. Writing just `TYPE` is short for `{type: TYPE}`.", ""]
        self.add_table(self.names[FileSettings], "Any source", path="source", level=3)
        for name, cls in components.items():
            shared = self.keys_of(self.names[FileSettings]) if issubclass(cls.Settings, FileSettings) else None
            self.add_table(self.names[cls.Settings], f"`{name}`", path=name, level=3, omit=shared)

        self.add_table(self.names[Card], "The card of a model", path="card", level=2)
        self.add_table(self.names[TrainingSettings], "Preparing and training", path="", level=2)
        self.lines += ["## Models to train", "", "These are the keys of the section `model`, for each `type`.", ""]
        for recipe, name in recipes.items():
            self.add_table(recipe, self.headings[recipe], path=f"{name} model", level=3)
        return "\n".join(self.lines)

    def keys_of(self, name: str) -> dict:
        """Returns the schema of each key of a definition."""
        return self.definitions[name]["properties"]

    def add_table(self, name: str, heading: str, path: str, level: int, omit: dict | None = None) -> None:
        """Adds a definition's table, without the keys in `omit`, and then the tables of its subsections."""
        definition = self.definitions[name]
        self.lines += [f"{'#' * level} {heading}", ""]
        if "description" in definition:
            unwrapped = re.sub(r"(?<!\n)\n(?!\n)", " ", definition["description"])
            self.lines += [unwrapped, ""]
        self.lines += ["| Key | Value | Default | Meaning |", "| --- | --- | --- | --- |"]
        for key, schema in definition["properties"].items():
            if omit and omit.get(key) == schema:
                continue
            if key == "type" and "description" not in schema:
                continue
            value = self.describe(schema, f"{path}.{key}".lstrip("."))
            default = "required" if key in definition.get("required", ()) else default_of(schema)
            self.lines.append(f"| `{key}` | {value} | {default} | {schema.get('description', '')} |")
        self.lines.append("")

        subsections = self.pending
        self.pending = []
        for subsection in subsections:
            subheading = self.headings[subsection]
            self.add_table(subsection, subheading, path=subheading.split("`")[1], level=min(level + 1, 4))

    def describe(self, schema: dict, path: str) -> str:
        """Returns, in words, the values that the key at `path` accepts."""
        if "$ref" in schema:
            return self.link(referenced_name(schema), path)
        if choices := schema.get("anyOf", schema.get("oneOf")):
            return " or ".join(self.describe(choice, path) for choice in choices if choice.get("type") != "null")
        if "enum" in schema:
            return ", ".join(f"`{choice}`" for choice in schema["enum"])
        if "prefixItems" in schema:
            return f"[{', '.join(self.describe(item, path) for item in schema['prefixItems'])}]"
        if "items" in schema:
            return f"list of {self.describe(schema['items'], path)}"
        entries = schema.get("additionalProperties")
        if entries and isinstance(entries, dict):
            return f"names, each with {self.describe(entries, f'{path}.NAME')}"
        kind = schema.get("format", schema.get("type", "any"))
        return TYPE_WORDS.get(kind, kind)

    def link(self, name: str, path: str) -> str:
        """Returns a link to a definition's table, whose heading is the path at which it is first met."""
        if name not in self.headings:
            heading = f"`{path}`"
            if heading in self.headings.values():
                heading += " from a file" if path == "card.grid" else " without a run"
            self.headings[name] = heading
            self.pending.append(name)
        label = "a region" if name == self.names[Region] else "keys"
        anchor = re.sub(r"[^\w -]", "", self.headings[name]).lower().replace(" ", "-")
        return f"[{label}](#{anchor})"


def referenced_name(schema: dict) -> str:
    """Returns the name of the definition that a `$ref` points to."""
    return schema["$ref"].rpartition("/")[2]


def default_of(schema: dict) -> str:
    """Returns a key's default as it would be written in a namelist, or nothing if it is empty or a section."""
    default = schema.get("default")
    if isinstance(default, dict) and set(default) == {"months", "seconds"}:
        return f"`{Duration(**default)}`"
    if default in (None, []) or isinstance(default, dict):
        return ""
    return "`" + json.dumps(default).replace('"', "") + "`"


def api_page() -> str:
    """Returns the page of the Python API as Markdown."""
    blocks = [API_INTRODUCTION.rstrip()]
    for section, names in API_SECTIONS.items():
        blocks.append(f"## {section}")
        for name in names:
            blocks.append(f"### `{name}`")
            documented = pkgutil.resolve_name(name)
            if inspect.isclass(documented):
                blocks += class_blocks(documented)
            else:
                blocks += [code_block(signature(documented)), docstring(documented)]
    blocks.append(API_TYPES)
    return "\n\n".join(block for block in blocks if block) + "\n"


def class_blocks(cls: type) -> list[str]:
    """Returns the paragraphs about a class: its docstring, its attributes, and its public methods and properties."""
    blocks = [docstring(cls), code_block(attributes(cls))]
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("esm"):
            members.update(vars(base))
    for name, member in members.items():
        if name.startswith("_"):
            continue
        if isinstance(member, classmethod | staticmethod) or inspect.isfunction(member):
            method = getattr(cls, name)
            blocks += [f"#### `{cls.__name__}.{name}`", code_block(signature(method)), docstring(method)]
        elif isinstance(member, property | cached_property):
            blocks += [f"#### `{cls.__name__}.{name}`", docstring(member)]
    return blocks


def attributes(cls: type) -> str:
    """Returns the source lines that declare a class's public attributes, with their comments."""
    source = inspect.getsource(cls)
    lines = source.splitlines()
    declarations = []
    for node in ast.parse(source).body[0].body:
        if not isinstance(node, ast.AnnAssign) or node.target.id.startswith("_"):
            continue
        first = node.lineno - 1
        while lines[first - 1].lstrip().startswith("#"):
            first -= 1
        declarations += lines[first : node.end_lineno]
    return textwrap.dedent("\n".join(declarations))


def signature(function: object) -> str:
    """Returns a function's signature as its source spells it, with one parameter on each line if it is long."""
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    node.args.args = [argument for argument in node.args.args if argument.arg not in ("self", "cls")]
    parameters = ast.unparse(node.args)
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    parameters = re.sub(r"(?<=\S)=", " = ", parameters)
    parameters = re.sub(r"\b(arguments|schema)\.", "", parameters)  # The table of types gives the bare names.
    one_line = f"{node.name}({parameters}){returns}"
    if len(one_line) <= SIGNATURE_WIDTH:
        return one_line
    parameters = re.sub(r", (?=\*|\w+: )", ",\n    ", parameters)
    return f"{node.name}(\n    {parameters},\n){returns}"


def docstring(documented: object) -> str:
    """Returns a docstring as Markdown. Sections such as `Args:` become lists."""
    text = inspect.getdoc(documented) or ""
    if dataclasses.is_dataclass(documented) and text.startswith(f"{documented.__name__}("):
        return ""  # The dataclass decorator made this one up.
    return re.sub(r"^(\w+):\n((?:    .*\n?)+)", section_as_list, text, flags=re.MULTILINE)


def section_as_list(section: re.Match) -> str:
    """Returns an indented section of a docstring as a title and a Markdown list."""
    title, body = section.groups()
    items = re.sub(r"^([\w*]+): ", r"- `\1`: ", textwrap.dedent(body), flags=re.MULTILINE)
    return f"**{title}**\n\n{items}"


def code_block(code: str) -> str:
    """Returns Python code as a fenced block, or nothing if there is no code."""
    return f"```python\n{code}\n```" if code else ""


def main() -> None:
    """Writes the three files."""
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs"
    (folder / "reference.md").write_text(KeyReference().text(), "utf-8")
    (folder / "api.md").write_text(api_page(), "utf-8")
    (folder / "namelist.schema.json").write_text(json.dumps(editors.json_schema(), separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
