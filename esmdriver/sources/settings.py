"""The one form that describes files of data."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from esmdriver.namelist.values import Location, Settings, Several, SourceSettings


class VariableSettings(Settings):
    name: str | None = None
    units: str | None = None


def _typed(value: Any) -> Any:
    """fsspec's options have no schema here, so what reads as a boolean or a whole number is one."""
    if isinstance(value, dict):
        return {str(key): _typed(item) for key, item in value.items()}
    return (
        {"true": True, "false": False}.get(value.lower(), int(value) if value.isdecimal() else str(value))
        if isinstance(value, str)
        else value
    )


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class MaskSettings(Settings):
    sea: str | None = None
    land: str | None = None
    path: Location | None = None

    @model_validator(mode="after")
    def _one_variable(self) -> Self:
        if (self.sea is None) == (self.land is None):
            raise ValueError("name the mask's variable under either 'sea' or 'land'")
        return self


class FileSettings(SourceSettings):
    path: Several[Location] = Field(min_length=1)
    variables: dict[str, Annotated[VariableSettings, BeforeValidator(_named)]] = {}
    stamp: Literal["instant", "start", "middle", "end"] | None = None
    member: int | None = Field(None, ge=0)
    mask: MaskSettings | None = None
    order: Literal["nested", "ring", "faces"] | None = None
    weights: Location | None = None
    storage: dict[str, Annotated[Any, BeforeValidator(_typed)]] = {}
    gustiness: float | None = Field(None, ge=0)
