"""The units and colours in which a quantity is shown."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cmocean
import numpy as np
from matplotlib.colors import Colormap

INK, ACCENT = "#17537d", "#c2401b"
_COLOURS = {"K": "thermal", "J m-2": "thermal", "1e-3": "haline", "m s-1": "speed", "1": "matter"}


@dataclass(frozen=True)
class Scale:
    """`kind` is `value`, `spread`, or `change` for what is centred on zero."""

    about: Mapping[str, Any]  # The array's attributes.
    kind: str = "value"

    @property
    def icy(self) -> bool:
        return "sea ice" in self.about.get("long_name", "")

    @property
    def _anomalous(self) -> bool:
        return (
            "difference" in self.about.get("units_metadata", "")
            or "anomaly" in self.about.get("long_name", "").split()[-1:]
        )

    def shown(self, values: np.ndarray) -> np.ndarray:
        units = self.about["units"]
        absolute = units == "K" and self.kind == "value" and not self._anomalous
        return values - 273.15 if absolute else values / {"m2": 1e12, "J m-2": 1e9, "J": 1e21}.get(units, 1)

    @property
    def label(self) -> str:
        units = self.about["units"]
        names = {"K": "°C", "m2": "million km²", "J m-2": "GJ m⁻²", "J": "ZJ", "1": "", "1e-3": "g kg⁻¹"}
        return names.get(units, units.replace("-1", "⁻¹").replace("-2", "⁻²"))

    def colours(self, shown: np.ndarray) -> tuple[Colormap, float, float]:
        """The colour map and its limits."""
        finite = shown[np.isfinite(shown)] if np.isfinite(shown).any() else np.zeros(1)
        low, high = np.percentile(finite, (0.3, 99.7))
        if self.icy or low == high:
            low, high = finite.min(), finite.max()
        if self.kind == "spread":
            return cmocean.cm.amp, 0, high or 1
        if self.kind == "change" or self._anomalous or (low < 0 < high and self.about["units"] not in ("K", "J m-2")):
            reach = max(-low, high) or 1
            return cmocean.cm.balance_r if self.icy else cmocean.cm.balance, -reach, reach
        name = "ice" if self.icy else _COLOURS.get(self.about["units"], "deep")
        return cmocean.cm.cmap_d[name], low, high if high > low else low + 1
