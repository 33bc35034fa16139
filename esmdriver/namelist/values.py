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

from esmdriver import hub, registry
from esmdriver.clock import CALENDARS, Calendar, Duration
from esmdriver.errors import InputError, suggest
from esmdriver.files import is_url
from esmdriver.namelist.text import Origin, Section, Text

T = TypeVar("T")
S = TypeVar("S", bound="Settings")
DATA_SUFFIXES = (".nc", ".zarr", ".grib")
SHORTHAND = ConfigDict(json_schema_extra={"shorthand": True})  # For a section that may be written as a value alone.


def _format(name: str) -> WithJsonSchema:
    """Returns the annotation that tells the reference and editors what to call a value with a validator of ours."""
    return WithJsonSchema({"type": "string", "format": name})


class Settings(BaseModel):
    """A section of a namelist. An unknown key is an error, and a key without a value counts as not given."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in keys:
                where = f"{key.origin.label}: " if isinstance(key, Text) else ""
                raise InputError(f"{where}unknown key '{key}'. {suggest(key, keys)}")
        return {key: value for key, value in given.items() if value is not None}

    def resolved(self) -> dict[str, Any]:
        """Returns the settings as plain data, with the defaults filled in."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def validate(schema: type[S], tree: Section, calendar: str = "standard") -> S:
    """Returns a tree as typed settings, or raises one error that gives the file, the line and the key."""
    try:
        return schema.model_validate(tree, context=Calendar(CALENDARS.get(calendar.lower(), "standard")))
    except ValidationError as failure:
        error = failure.errors()[0]
    where = _origin_at(tree, error["loc"]).label
    keys = [str(step) for step in error["loc"] if not str(step).startswith("[")]  # Those are the tags of unions.
    if keys:
        where += f": {'.'.join(keys)}"
    raise InputError(f"{where}: {_in_plain_words(error)}")


def _origin_at(tree: Section, steps: tuple[int | str, ...]) -> Origin:
    """Returns the origin of the last key or value along a path that was written in the tree."""
    node: Any = tree
    origin = tree.origin
    for step in steps:
        if isinstance(node, Section) and step in node:
            origin = next((key.origin for key in node if key == step and isinstance(key, Text)), origin)
            node = node[str(step)]
            if isinstance(node, Text):
                origin = node.origin
        elif isinstance(node, list) and isinstance(step, int) and step < len(node):
            node = node[step]
            if isinstance(node, Text | Section):
                origin = node.origin
    return origin


def _in_plain_words(error: Mapping[str, Any]) -> str:
    """Returns one of pydantic's errors as the end of a sentence."""
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        message = "this key is required"
    elif error["type"] in ("model_type", "dict_type"):
        message = "this must be a mapping of keys to values"
    elif error["type"] != "value_error" and isinstance(error["input"], str):
        message = f"{message[0].lower()}{message[1:]}, not '{error['input']}'"
    return message if message[-1] in ".?" else f"{message}."


def _text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike | Duration):
        raise ValueError("this takes a single value, not a list or mapping")
    return value if isinstance(value, str) else str(value)


def _location(value: Any) -> str:
    text = _text(value)
    if hub.is_on_hub(text):
        _require_name_on_hub(text)
    if text.startswith(registry.BUILTIN) or is_url(text):
        return str(text)
    folder = text.origin.folder if isinstance(text, Text) else Path()
    location = os.path.abspath(folder / os.path.expanduser(text))
    if isinstance(text, Text):
        text.location = location
    return location


def _require_name_on_hub(location: str) -> None:
    try:
        hub.parse(location)
    except InputError as error:
        raise ValueError(str(error)) from None


def _local(location: str) -> str:
    if not os.path.isabs(location):
        raise ValueError("this must be a path on a file system")
    return location


def _local_or_on_hub(location: str) -> str:
    if not os.path.isabs(location) and not hub.is_on_hub(location):
        raise ValueError("this must be a path on a file system, or hf://OWNER/NAME@REVISION/FILE")
    return location


def _date(value: Any, info: ValidationInfo) -> str:
    calendar = info.context or Calendar()
    return calendar.text(calendar.parse(_text(value)))


def _moment(value: Any, info: ValidationInfo) -> str:
    text = _text(value).strip()
    if not text.startswith("+"):
        return _date(value, info)
    offset = Duration.parse(text[1:])
    return f"+{_positive(offset) if offset.nominal else offset}"


def date_of(moment: str | None, start: str, calendar: Calendar) -> str | None:
    """Returns the date that a time such as `+10d` stands for, in a run from `start`. A date stays as it is."""
    if not moment or not moment.startswith("+"):
        return moment
    return calendar.text(calendar.add(calendar.parse(start), Duration.parse(moment[1:])))


def _grid_name(name: str) -> str:
    from esmdriver.grids.shapes import named_grid  # It imports torch, which reading a campaign does not need.

    return named_grid(name).name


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


def _without_empty_entries(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    return {key: value for key, value in given.items() if value is not None}


def _guess_types(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _guess_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_guess_types(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    return int(value) if value.isdecimal() else str(value)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _duration(value: Any) -> Duration:
    return Duration.parse(_text(value))


Options = Annotated[dict[str, Any], BeforeValidator(_guess_types)]
"""Another library's options. They have no schema here, so what reads as a boolean or a whole number is one."""
Name = Annotated[str, AfterValidator(_name)]
Location = Annotated[str, PlainValidator(_location), _format("path")]
"""A path, made absolute from the namelist that holds it; a name on the hub; an fsspec URL; or `builtin:NAME`."""
LocalPath = Annotated[Location, AfterValidator(_local)]
ModelPath = Annotated[Location, AfterValidator(_local_or_on_hub)]
"""A path, or `hf://OWNER/NAME@REVISION/FILE`. `esmdriver.hub.local_path` says where either lies on this machine."""
Date = Annotated[str, PlainValidator(_date), _format("date")]
"""A date of the namelist's calendar, as text in ISO 8601."""
Moment = Annotated[str, PlainValidator(_moment), _format("date")]
"""A date, or a time from the run's start such as `+10d`."""
Offset = Annotated[Duration, PlainValidator(_duration), PlainSerializer(str), _format("duration")]
"""A duration, which may be zero or negative."""
Span = Annotated[Offset, AfterValidator(_positive)]
"""A duration above zero."""
CalendarName = Annotated[str, AfterValidator(_calendar)]
GridName = Annotated[str, AfterValidator(_grid_name), _format("grid")]
"""The name of a grid, such as `hpx32` or `1deg`."""
Several = Annotated[list[T], BeforeValidator(_as_list), AfterValidator(_distinct)]
"""A list, which may be written as its only item."""
Named = Annotated[dict[Name, T], BeforeValidator(_without_empty_entries)]
"""Entries under names of the user's choice. One without a value is dropped, which undoes an inherited one."""


class ComponentSettings(Settings):
    """The base of every component's `Settings`."""

    type: str


class SourceSettings(ComponentSettings):
    """The base of the `Settings` of every source of data."""

    fields: Several[str] | None = Field(None, description="the only fields to take from this source")
    fallback: "AnySource | None" = Field(None, description="a source for the fields that this one lacks")
    beyond: "AnySource | None" = Field(None, description="a source that takes over after this one's last record")
    regrid: Literal["conservative", "bilinear"] = Field("conservative", description="onto a model's grid")


def _component(given: Any, info: ValidationInfo) -> ComponentSettings:
    if isinstance(given, ComponentSettings):
        return given
    if isinstance(given, str):
        if given.endswith(DATA_SUFFIXES):
            raise ValueError(f"for data in files, write {{path: {given}}}")
        if re.fullmatch(r"[-+]?[\d.]+", given):
            raise ValueError("this takes a source, such as {path: FILE}, and not a number")
        given = {"type": given}
    if not isinstance(given, Mapping):
        raise ValueError("this must be a type, or a mapping with a 'type' or a 'path'")
    if given.get("type") is None:
        if "path" not in given:
            raise ValueError(f"'type' is required. {suggest('', registry.component_types())}")
        given = {**given, "type": "replay"}
    component = registry.component_class(_text(given["type"]))
    return component.Settings.model_validate(given, context=info.context)


def _source(settings: ComponentSettings) -> ComponentSettings:
    if not isinstance(settings, SourceSettings):
        raise ValueError(f"'{settings.type}' is a model, and a source of data is needed here")
    return settings


_TYPED = PlainValidator(_component), PlainSerializer(Settings.resolved)
AnyComponent = Annotated[ComponentSettings, *_TYPED, WithJsonSchema({"format": "component"})]
AnySource = Annotated[SourceSettings, *_TYPED, AfterValidator(_source), WithJsonSchema({"format": "source"})]
SourceSettings.model_rebuild()
