"""The units and colours in which a quantity is shown."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import cmocean
import numpy as np
from matplotlib.colors import Colormap

INK = "#17537d"
ACCENT = "#c2401b"

# Each of these is by the units in the store.
_COLOUR_MAPS = {"K": "thermal", "J m-2": "thermal", "1e-3": "haline", "m s-1": "speed", "1": "matter"}
_DIVISORS = {"m2": 1e12, "J m-2": 1e9, "J": 1e21}
_LABELS = {
    "K": "°C",
    "m2": "million km²",
    "1e6 km2": "million km²",
    "1e21 J": "ZJ",
    "J m-2": "GJ m⁻²",
    "J": "ZJ",
    "1": "",
    "1e-3": "g kg⁻¹",
}


@dataclass(frozen=True)
class Scale:
    """How an array with these attributes is shown: as a `value`, a `spread`, or a `change` that is centred on zero.

    A `response` is a change that may be confined to a few cells, so its colours reach to its very peak. A `ratio` is
    centred on one.
    """

    attrs: Mapping[str, Any]
    kind: Literal["value", "spread", "change", "response", "ratio"] = "value"

    @property
    def is_ice(self) -> bool:
        """Whether the quantity is of sea ice."""
        return "sea ice" in self.attrs.get("long_name", "")

    @property
    def label(self) -> str:
        """The units of what is `shown`."""
        return _LABELS.get(self.attrs["units"], self.symbol)

    @property
    def symbol(self) -> str:
        """The stored units, as they are printed."""
        units = self.attrs["units"]
        return "" if units == "1" else units.replace("-1", "⁻¹").replace("-2", "⁻²")

    def shown(self, values: np.ndarray) -> np.ndarray:
        """Returns stored values in the units that people read."""
        units = self.attrs["units"]
        if units == "K" and self.kind == "value" and not self.is_anomaly:
            return values - 273.15
        return values / _DIVISORS.get(units, 1)

    def colours(self, shown: np.ndarray) -> tuple[Colormap, float, float]:
        """Returns the colour map and its limits."""
        units = self.attrs["units"]
        finite = shown[np.isfinite(shown)] if np.isfinite(shown).any() else np.zeros(1)
        low, high = np.percentile(finite, (0.3, 99.7))
        if self.is_ice or low == high or self.kind == "response":
            low = finite.min()
            high = finite.max()
        if self.kind == "ratio":
            return cmocean.cm.curl, 0, 2
        if self.kind == "spread":
            return cmocean.cm.amp, 0, high or 1
        has_both_signs = low < 0 < high and units not in ("K", "J m-2")
        if self.kind in ("change", "response") or self.is_anomaly or has_both_signs:
            reach = max(-low, high) or 1
            return cmocean.cm.balance_r if self.is_ice else cmocean.cm.balance, -reach, reach
        name = "ice" if self.is_ice else _COLOUR_MAPS.get(units, "deep")
        return cmocean.cm.cmap_d[name], low, high if high > low else low + 1

    @property
    def is_anomaly(self) -> bool:
        """Whether the values are departures from a climatology already."""
        last_word = self.attrs.get("long_name", "").split()[-1:]
        return "difference" in self.attrs.get("units_metadata", "") or last_word == ["anomaly"]
