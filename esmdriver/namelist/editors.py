"""The namelist's schema as JSON Schema, with every installed component's keys, for editors."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from esmdriver import registry
from esmdriver.namelist.schema import CampaignSettings, CaseSettings
from esmdriver.namelist.training import TrainingSettings
from esmdriver.namelist.values import SourceSettings

Schema = dict[str, Any]


def definitions(*others: type[BaseModel]) -> tuple[dict[Any, str], Schema]:
    """The name of each section's definition, and the definitions. `component`, `source` and `recipe` are among them."""
    classes = {name: registry.component_class(name) for name in registry.component_types()}
    kinds = {
        "component": {name: own.Settings for name, own in classes.items()},
        "source": {name: own.Settings for name, own in classes.items() if issubclass(own.Settings, SourceSettings)},
        "recipe": {name: own.Recipe for name, own in classes.items() if hasattr(own, "Recipe")},
    }
    models: list[Any] = [
        CaseSettings,
        CampaignSettings,
        TrainingSettings,
        *others,
        *kinds["component"].values(),
        *kinds["recipe"].values(),
    ]
    references, whole = models_json_schema([(model, "validation") for model in dict.fromkeys(models)])
    names, found = {model: entry["$ref"].rpartition("/")[2] for (model, _), entry in references.items()}, whole["$defs"]
    for kind, types in kinds.items():
        # A path alone makes a source a replay. Otherwise the type may be inherited, and then any keys may follow.
        rules = [
            {
                "if": {"type": "object", "properties": {"type": {"const": name}}, "required": ["type"]},
                "then": _link(names[model]),
            }
            for name, model in types.items()
        ]
        named = {"enum": list(types)}
        found[kind] = {"anyOf": [named, {"type": "object", "properties": {"type": named}}], "allOf": rules}
    return names, found


def json_schema() -> Schema:
    """It requires no key, since any may be inherited, and `esmdriver check` has the last word."""
    names, found = definitions()
    sections: Schema = {"extends": {"type": "string", "description": "another namelist to start from"}}
    for model in (CaseSettings, CampaignSettings, TrainingSettings):
        for key, section in found.pop(names[model])["properties"].items():
            sections[key] = {"anyOf": [sections[key], section]} if sections.get(key, section) != section else section
    root = {"title": "An esmdriver namelist", "type": "object", "properties": sections, "additionalProperties": False}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **_lenient(root),
        "$defs": {name: _lenient(entry) for name, entry in found.items()},
    }


def _link(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _lenient(node: Any) -> Any:
    """Allows what the namelist does: a list's only item for the list, a name for a mapping, and a key with no value."""
    if isinstance(node, list):
        return [_lenient(item) for item in node]
    if not isinstance(node, Mapping) or "if" in node:
        return node
    if node.get("format") in ("component", "source", "recipe"):
        node = {key: value for key, value in node.items() if key != "format"} | _link(node["format"])
    own = {
        key: _lenient(value)
        for key, value in node.items()
        if key not in ("required", "properties", "default", "title", "format")
    }
    own |= {"default": node["default"]} if "default" in node else {}
    if "properties" in node:
        own["properties"] = {key: _or_null(_lenient(value)) for key, value in node["properties"].items()}
    if isinstance(own.get("additionalProperties"), Mapping):
        own["additionalProperties"] = _or_null(own["additionalProperties"])
    if "oneOf" in own:
        own["anyOf"] = own.pop("oneOf")
    if own.pop("shorthand", None):
        own["type"] = ["object", "array", "string"]
    if own.get("type") == "array" and "items" in own:
        return _noted(own, [own["items"], own])
    # YAML reads 1e-3 as text, and "1" as a number.
    return own | {"type": ["number", "string"]} if own.get("type") in ("number", "string") else own


def _or_null(schema: Schema) -> Schema:
    return _noted(schema, [schema, {"type": "null"}])


def _noted(schema: Schema, choices: list[Schema]) -> Schema:
    """Editors show a description only from the outermost schema."""
    notes: Schema = {key: schema.pop(key) for key in ("description", "default") if key in schema}
    return {"anyOf": choices, **notes}
