"""The namelist's schema as JSON Schema, with every installed component's keys, for editors."""

import logging
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from esmdriver import registry
from esmdriver.namelist.schema import CampaignSettings, CaseSettings
from esmdriver.namelist.training import TrainingSettings
from esmdriver.namelist.values import SourceSettings

Schema = dict[str, Any]

_NAMELISTS = (CaseSettings, CampaignSettings, TrainingSettings)

log = logging.getLogger("esmdriver")


def definitions(*others: type[BaseModel]) -> tuple[dict[Any, str], Schema]:
    """Returns the name of each section's definition, and the definitions.

    `component`, `source` and `recipe` are among them. Each of those chooses a section by its `type`.
    """
    classes = _loadable_components()
    components = {name: component.Settings for name, component in classes.items()}
    sources = {name: settings for name, settings in components.items() if issubclass(settings, SourceSettings)}
    recipes = {name: component.Recipe for name, component in classes.items() if hasattr(component, "Recipe")}

    models: list[Any] = [*_NAMELISTS, *others, *components.values(), *recipes.values()]
    references, whole = models_json_schema([(model, "validation") for model in dict.fromkeys(models)])
    names = {model: reference["$ref"].rpartition("/")[2] for (model, _), reference in references.items()}
    found = whole["$defs"]
    for kind, types in (("component", components), ("source", sources), ("recipe", recipes)):
        found[kind] = _chosen_by_type({type_name: names[model] for type_name, model in types.items()})
    return names, found


def _loadable_components() -> dict[str, Any]:
    """Returns each type's class, and warns of those that cannot be loaded."""
    classes = {}
    for name in registry.component_types():
        try:
            classes[name] = registry.component_class(name)
        except ValueError as error:
            log.warning("The schema leaves out '%s': %s", name, error)
    return classes


def _chosen_by_type(definition_names: dict[str, str]) -> Schema:
    """A path alone makes a source a replay. Otherwise the type may be inherited, and then any keys may follow."""
    rules = [
        {
            "if": {"type": "object", "properties": {"type": {"const": type_name}}, "required": ["type"]},
            "then": _link(definition),
        }
        for type_name, definition in definition_names.items()
    ]
    any_type = {"enum": list(definition_names)}
    return {"anyOf": [any_type, {"type": "object", "properties": {"type": any_type}}], "allOf": rules}


def json_schema() -> Schema:
    """Returns one schema for every kind of namelist.

    It requires no key, since any may be inherited, and `esmdriver check` has the last word.
    """
    names, found = definitions()
    sections: Schema = {"extends": {"type": "string", "description": "another namelist to start from"}}
    for model in _NAMELISTS:
        for key, section in found.pop(names[model])["properties"].items():
            if key in sections and sections[key] != section:
                sections[key] = {"anyOf": [sections[key], section]}
            else:
                sections[key] = section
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
    schema = {
        key: _lenient(value)
        for key, value in node.items()
        if key not in ("required", "properties", "default", "title", "format")
    }
    if "default" in node:
        schema["default"] = node["default"]
    if "properties" in node:
        schema["properties"] = {key: _or_null(_lenient(value)) for key, value in node["properties"].items()}
    if isinstance(schema.get("additionalProperties"), Mapping):
        schema["additionalProperties"] = _or_null(schema["additionalProperties"])
    if "oneOf" in schema:
        schema["anyOf"] = schema.pop("oneOf")
    if schema.pop("shorthand", None):
        schema["type"] = ["object", "array", "string"]
    if schema.get("type") == "array" and "items" in schema:
        return _any_of(schema, [schema["items"], schema])
    if schema.get("type") in ("number", "string"):  # YAML reads 1e-3 as text, and "1" as a number.
        schema["type"] = ["number", "string"]
    return schema


def _or_null(schema: Schema) -> Schema:
    return _any_of(schema, [schema, {"type": "null"}])


def _any_of(schema: Schema, choices: list[Schema]) -> Schema:
    """Returns a choice of schemas, and moves the notes of `schema` to it. Editors show only the outermost's."""
    notes: Schema = {key: schema.pop(key) for key in ("description", "default") if key in schema}
    return {"anyOf": choices, **notes}
