"""The types of value that namelists hold, for the driver's schema and for components' own settings."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from esmdriver import registry
from esmdriver.clock import CALENDARS, Calendar, Duration
from esmdriver.errors import InputError, suggest
from esmdriver.grids.shapes import named_grid
from esmdriver.namelist.text import Section, Text

T = TypeVar("T")
S = TypeVar("S", bound="Settings")
SHORTHAND = ConfigDict(json_schema_extra={"shorthand": True})  # For a section that may be written as a value alone.


def _kind(name: str) -> WithJsonSchema:
    """What the reference and editors call a value that has a validator of ours."""
    return WithJsonSchema({"type": "string", "format": name})


class Settings(BaseModel):
    """A section of a namelist. An unknown key is an error, and a key without a value counts as not given."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in keys:
                where = f"{key.origin.label}: " if isinstance(key, Text) else ""
                raise InputError(f"{where}unknown key '{key}'. {suggest(key, keys)}")
        return {key: value for key, value in given.items() if value is not None}

    def resolved(self) -> dict[str, Any]:
        """As plain data, with the defaults filled in."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def validate(schema: type[S], tree: Section, calendar: str = "standard") -> S:
    """Types the tree, or raises one error that gives the file, the line and the key."""
    try:
        return schema.model_validate(tree, context=Calendar(CALENDARS.get(calendar.lower(), "standard")))
    except ValidationError as failure:
        error = failure.errors()[0]
    node: Any = tree
    origin = tree.origin
    for step in error["loc"]:
        if isinstance(node, Section) and step in node:
            origin = next((key.origin for key in node if key == step and isinstance(key, Text)), origin)
            node = node[str(step)]
        elif isinstance(node, list) and isinstance(step, int):
            node = node[step]
        else:
            continue
        origin = (
            node.origin if isinstance(node, Text) or (isinstance(step, int) and isinstance(node, Section)) else origin
        )
    key = ".".join(str(step) for step in error["loc"] if not str(step).startswith("["))
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        message = "this key is required"
    elif error["type"] in ("model_type", "dict_type"):
        message = "this must be a mapping of keys to values"
    elif error["type"] != "value_error" and isinstance(error["input"], str):
        message = f"{message[0].lower()}{message[1:]}, not '{error['input']}'"
    raise InputError(f"{origin.label}: {key}{': ' if key else ''}{message}{'' if message[-1] in '.?' else '.'}")


def _text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike | Duration):
        raise ValueError("this takes a single value, not a list or mapping")
    return value if isinstance(value, str) else str(value)


def _location(value: Any) -> str:
    text = _text(value)
    if text.startswith(registry.BUILTIN) or "://" in text:
        return str(text)
    return os.path.abspath((text.origin.folder if isinstance(text, Text) else Path()) / os.path.expanduser(text))


def _local(location: str) -> str:
    if not os.path.isabs(location):
        raise ValueError("this must be a path on a file system")
    return location


def _date(value: Any, info: ValidationInfo) -> str:
    calendar = info.context or Calendar()
    return calendar.text(calendar.parse(_text(value)))


def _positive(duration: Duration) -> Duration:
    if not 0 < duration.nominal <= Duration(12 * 10_000).nominal:
        raise ValueError("the duration must be above zero and at most 10000y")
    return duration


def _calendar(name: str) -> str:
    if name.lower() not in CALENDARS:
        raise ValueError(f"'{name}' is not a CF calendar. {suggest(name, CALENDARS)}")
    return CALENDARS[name.lower()]


def _name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise ValueError(f"the name '{name}' may hold only letters, digits, '_', '-' and '.'")
    return name


def _distinct(items: list[Any]) -> list[Any]:
    counts = Counter(item for item in items if isinstance(item, str))
    if repeated := [item for item, count in counts.items() if count > 1]:
        raise ValueError(f"'{repeated[0]}' is listed twice")
    return items


def _entries(given: Any) -> Any:
    return {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else given


def _guessed(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _guessed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_guessed(item) for item in value]
    return (
        {"true": True, "false": False}.get(value.lower(), int(value) if value.isdecimal() else str(value))
        if isinstance(value, str)
        else value
    )


Options = Annotated[dict[str, Any], BeforeValidator(_guessed)]
"""Another library's options. They have no schema here, so what reads as a boolean or a whole number is one."""
Name = Annotated[str, AfterValidator(_name)]
Location = Annotated[str, PlainValidator(_location), _kind("path")]
"""A path, made absolute from the namelist that holds it; an fsspec URL; or `builtin:NAME`."""
LocalPath = Annotated[Location, AfterValidator(_local)]
Date = Annotated[str, PlainValidator(_date), _kind("date")]
Offset = Annotated[
    Duration, PlainValidator(lambda value: Duration.parse(_text(value))), PlainSerializer(str), _kind("duration")
]
Span = Annotated[Offset, AfterValidator(_positive)]
CalendarName = Annotated[str, AfterValidator(_calendar)]
GridName = Annotated[str, AfterValidator(lambda name: named_grid(name).name), _kind("grid")]
Several = Annotated[
    list[T],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    AfterValidator(_distinct),
]
"""A list, which may be written as its only item."""
Named = Annotated[dict[Name, T], BeforeValidator(_entries)]
"""Entries under names of the user's choice. One without a value is dropped, which undoes an inherited one."""


class ComponentSettings(Settings):
    """The base of every component's `Settings`."""

    type: str


class SourceSettings(ComponentSettings):
    fields: Several[str] | None = Field(None, description="the only fields to take from this source")
    fallback: "AnySource | None" = Field(None, description="a source for the fields that this one lacks")
    beyond: "AnySource | None" = Field(None, description="a source that takes over after this one's last record")
    regrid: Literal["conservative", "bilinear"] = Field("conservative", description="onto a model's grid")


def _component(given: Any, info: ValidationInfo) -> ComponentSettings:
    if isinstance(given, ComponentSettings):
        return given
    if isinstance(given, str):
        given = {"type": given}
    if not isinstance(given, Mapping):
        raise ValueError("this must be a type, or a mapping with a 'type' or a 'path'")
    if given.get("type") is None:
        if "path" not in given:
            raise ValueError(f"'type' is required. {suggest('', registry.component_types())}")
        given = {**given, "type": "replay"}
    return registry.component_class(_text(given["type"])).Settings.model_validate(given, context=info.context)


def _source(settings: ComponentSettings) -> ComponentSettings:
    if not isinstance(settings, SourceSettings):
        raise ValueError(f"'{settings.type}' is a model, and a source of data is needed here")
    return settings


_TYPED = PlainValidator(_component), PlainSerializer(Settings.resolved)
AnyComponent = Annotated[ComponentSettings, *_TYPED, WithJsonSchema({"format": "component"})]
AnySource = Annotated[SourceSettings, *_TYPED, AfterValidator(_source), WithJsonSchema({"format": "source"})]
SourceSettings.model_rebuild()
