"""What is asked of a score, in a form that can be sent to a worker."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from pydantic import model_validator

from esmdriver.analysis.score.measures import BASELINES, MEASURES
from esmdriver.analysis.score.table import TableSettings
from esmdriver.namelist.regions import Region
from esmdriver.namelist.schema import ComputeSettings
from esmdriver.namelist.values import AnySource, Named, Settings, Several, Span


class Request(Settings):
    """The arguments of `score`, validated as the keys of a namelist are."""

    truth: AnySource | None = None
    table: TableSettings | None = None  # The truth, if it is a CSV file.
    climatology: tuple[int, int] | None = None
    prepared_climatology: AnySource | None = None
    baselines: Several[Literal[*BASELINES, "none"]] | None = None  # type: ignore[valid-type]
    regions: Named[Region] = {}
    variables: Several[str] | None = None
    measures: Several[Literal[*MEASURES]] | None = None  # type: ignore[valid-type]
    map_leads: Several[Span] = []
    map_depths: Several[float] = []
    remove_drift: bool = False
    compute: ComputeSettings = ComputeSettings()

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        asked = self.baselines or []
        if self.climatology and not 0 < self.climatology[0] <= self.climatology[1] < 9999:
            raise ValueError("--climatology takes the first and the last year, in that order")
        if self.climatology and self.prepared_climatology:
            raise ValueError("give either the climatology's years or a prepared climatology")
        if self.prepared_climatology and "damped_persistence" in asked:
            raise ValueError("damped persistence is fitted to single years, which a prepared climatology does not hold")
        if "none" in asked and len(asked) > 1:
            raise ValueError("the baseline 'none' goes with no other")
        return self

    @property
    def baseline_names(self) -> list[str]:
        """The baselines to score, in their usual order. By default they are all that can be made."""
        if self.baselines is not None:
            return [name for name in BASELINES if name in self.baselines]
        return [name for name in BASELINES if name != "damped_persistence" or not self.prepared_climatology]


@dataclass(frozen=True)
class MapChoice:
    """The records that get maps."""

    leads: list[int] = field(default_factory=list)  # Counted from 0.
    example: int | None = None  # The time of the start whose own maps are kept.


@dataclass(frozen=True)
class Plan:
    """All that a worker needs to build its `Scorer`."""

    request: dict[str, Any]  # A `Request`, resolved.
    first_runs: Sequence[str]  # Each model's directory of the earliest start.
    stream: str
    of_indices: bool  # Whether the stream's indices are scored, in place of its maps.
    end: int  # Of the latest record of any start.
    leads: int
    id: str  # It keeps a lasting worker from reusing the readers of an earlier score.

    def to_json(self) -> str:
        """Returns the text that `score_records` takes."""
        return json.dumps(asdict(self))
