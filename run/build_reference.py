"""Writes docs/reference.md and docs/namelist.schema.json from the schema. A test fails when they are out of date."""

import json
import re
import sys
from pathlib import Path

from esmcomponents.external.card import Card
from esmdriver import registry
from esmdriver.namelist import editors
from esmdriver.namelist.period import CampaignRun
from esmdriver.namelist.regions import Region
from esmdriver.namelist.schema import CaseSettings
from esmdriver.namelist.sources import FileSettings
from esmdriver.namelist.training import TrainingSettings

HEAD = """\
# Reference

Every key, from the schema. [The namelist](namelist.md) has the syntax and the kinds of value. `run/build_reference.py`
writes this page.
"""
WORDS = {"string": "text", "integer": "whole number", "boolean": "`true` or `false`", "object": "mapping"}
KINDS = {
    "component": "[a component](#components)",
    "source": "[a source](#any-source)",
    "recipe": "[a recipe](#recipes)",
}


class Reference:
    def __init__(self) -> None:
        self.names, self.found = editors.definitions(Card, Region, FileSettings, CampaignRun)
        self.headings = {self.names[Region]: "A region"}
        self.lines, self.pending = [HEAD], []

    def value(self, schema: dict, path: str) -> str:
        """In words. A section that is met for the first time is named after where that was."""
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            if name not in self.headings:
                self.headings[name] = f"`{path}`" + " without a run" * (f"`{path}`" in self.headings.values())
                self.pending.append(name)
            anchor = re.sub(r"[^\w -]", "", self.headings[name]).lower().replace(" ", "-")
            return f"[{'a region' if name == self.names[Region] else 'keys'}](#{anchor})"
        if choices := schema.get("anyOf", schema.get("oneOf")):
            return " or ".join(self.value(choice, path) for choice in choices if choice.get("type") != "null")
        if "enum" in schema:
            return ", ".join(f"`{choice}`" for choice in schema["enum"])
        if "prefixItems" in schema:
            return f"[{', '.join(self.value(item, path) for item in schema['prefixItems'])}]"
        if "items" in schema:
            return f"list of {self.value(schema['items'], path)}"
        if isinstance(entries := schema.get("additionalProperties"), dict) and entries:
            return f"names, each with {self.value(entries, f'{path}.NAME')}"
        kind = schema.get("format", schema.get("type", "any"))
        return KINDS.get(kind, WORDS.get(kind, kind))

    def table(self, name: str, heading: str, path: str, level: int, without: dict | None = None) -> None:
        entry = self.found[name]
        self.lines += [f"{'#' * level} {heading}", ""]
        self.lines += [re.sub(r"(?<!\n)\n(?!\n)", " ", entry["description"]), ""] if "description" in entry else []
        self.lines += ["| Key | Value | Default | |", "| --- | --- | --- | --- |"]
        for key, schema in entry["properties"].items():
            if (without or {}).get(key) == schema or (key == "type" and "description" not in schema):
                continue
            default = schema.get("default")
            shown = (
                ""
                if default in (None, []) or isinstance(default, dict)
                else f"`{json.dumps(default).replace(chr(34), '')}`"
            )
            cells = (
                f"`{key}`",
                self.value(schema, f"{path}.{key}".lstrip(".")),
                "required" if key in entry.get("required", ()) else shown,
            )
            self.lines.append(f"| {' | '.join(cells)} | {schema.get('description', '')} |")
        self.lines.append("")
        inner, self.pending = self.pending, []
        for other in inner:
            self.table(other, self.headings[other], self.headings[other].split("`")[1], min(level + 1, 4))

    def text(self) -> str:
        names, classes = self.names, {name: registry.component_class(name) for name in registry.component_types()}
        recipes = {names[own.Recipe]: name for name, own in classes.items() if hasattr(own, "Recipe")}
        self.headings |= {recipe: f"The recipe of `{name}`" for recipe, name in recipes.items()}
        self.table(names[CaseSettings], "A run", "", 2)
        run = self.found[self.found[names[CaseSettings]]["properties"]["run"]["$ref"].rpartition("/")[2]]
        self.table(names[CampaignRun], "A campaign's `run`", "run", 3, run["properties"])
        self.table(names[Region], "A region", "region", 3)
        self.lines += ["## Components", "", "Each has a `type`, and a type alone stands for `{type: TYPE}`.", ""]
        self.table(names[FileSettings], "Any source", "source", 3)
        for name, own in classes.items():
            shared = self.found[names[FileSettings]]["properties"] if issubclass(own.Settings, FileSettings) else None
            self.table(names[own.Settings], f"`{name}`", name, 3, shared)
        self.table(names[Card], "The card of an ONNX model", "card", 2)
        self.table(names[TrainingSettings], "Preparing and training", "", 2)
        self.lines += ["## Recipes", "", "The section `model`, by its `type`.", ""]
        for recipe, name in recipes.items():
            self.table(recipe, self.headings[recipe], f"{name} recipe", 3)
        return "\n".join(self.lines)


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs"
    (folder / "reference.md").write_text(Reference().text(), "utf-8")
    (folder / "namelist.schema.json").write_text(json.dumps(editors.json_schema(), separators=(",", ":")) + "\n")
