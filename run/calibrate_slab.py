"""Fits the slab's flux correction and spins it up: writes slab-correction.nc and slab-state.nc.

It needs Debian's ferret-datasets for the temperatures at depth, and takes under a minute.

The slab is nudged to the embedded SST, and to the ice that this SST implies: OISST is near freezing where there is ice.
After each year the nudging is folded into the correction, until none is needed. Observed ice enters only through the
two numbers in ICE_EDGE, which were set by the March and September extents.
"""

import numpy as np
import torch

from build_data import FERRET, OCEAN, YEAR, read, regrid, write
from esmcomponents import geography
from esmcomponents.atmosphere.climatology import Climatology
from esmcomponents.ocean.slab import physics
from esmcomponents.ocean.slab.weather import Weather
from esmcomponents.seasons import Sun, neighbours, seasonal
from esmdriver.clock import DAY, Calendar
from esmdriver.component import Setup
from esmdriver.coupler.reader import Reader
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.fields import FIELDS
from esmdriver.sources.files import find

ICE_EDGE = {"north": 3.2, "south": 1.2}  # K above freezing at which the implied ice ends.
NUDGING = 12 * DAY
COVER = 2.0  # The metres of ice that an error of 1 in concentration counts as.
FITTING, SETTLING, AVERAGING, MEMBERS = 16, 12, 10, 4  # Years, and members.


def main() -> None:
    torch.manual_seed(0)
    calendar = Calendar("noleap")
    days = [DAY * day for day in range(365)]
    wet = (geography.land_fraction(OCEAN) < 1).numpy()
    reader = Reader(
        Climatology.Settings(type="climatology", path=["builtin:air", "builtin:sst"]), Setup(calendar, 0, DAY)
    )
    daily = {}
    for name in ("t2m", "ws10", "sst"):
        regridded = RegriddedField(reader.source_field(FIELDS[name]), OCEAN, wet, None, 0)
        daily[name] = torch.cat([regridded.read(day, day + DAY) for day in days])[:, wet]
    edge = torch.tensor(np.where(OCEAN.lat > 0, ICE_EDGE["north"], ICE_EDGE["south"])[wet]).float()
    cover = (1 - (daily["sst"] - physics.FREEZING) / edge).clamp(0, 1)
    target_ice = -physics.CLOSING * torch.log(1 - 0.92 * cover) + 1.2 * cover.amin(0) ** 2
    target_sst = physics.FREEZING + (daily["sst"] - physics.FREEZING).clamp(min=0) * (1 - cover)

    atlas = FERRET / "ocean_atlas_subset.nc"
    levels = list(find([str(atlas)])[0].open()["ZAXLEVIT19"].values)
    grid, temperatures = read(atlas, "TEMP")
    deep = temperatures[:, [levels.index(depth) for depth in physics.DEPTH[1:]]].mean(0) + 273.15
    reference = torch.tensor(regrid(grid, deep, OCEAN)[0][:, wet]).clamp(min=physics.FREEZING)
    # Where ice lies, a halocline keeps the warmer water below away from it.
    reference = torch.lerp(reference, reference.minimum(target_sst.mean(0) + 0.5), cover.amax(0))

    weather, sun = Weather(OCEAN, 1, torch.device("cpu")), Sun(OCEAN, calendar)
    weather._modes = weather._modes[:, wet]
    weather._air_std = weather._air_std[wet]
    suns = [(sun.daily_mean(day + DAY // 2) * physics.transmission(OCEAN.lat))[wet] for day in days]
    hats = torch.zeros(365, 12)
    for k, day in enumerate(days):
        before, after, weight = neighbours(calendar.phase(day + DAY // 2), 12)
        hats[k, before], hats[k, after] = 1 - weight, weight

    temperature = torch.cat([target_sst[:1], reference]).double().repeat(MEMBERS, 1, 1)
    ice, modes = target_ice[0].double().repeat(MEMBERS, 1), torch.randn(MEMBERS, *Weather.shape)
    correction, sums = torch.zeros(12, wet.sum()), torch.zeros(12, 6, wet.sum(), dtype=torch.float64)
    for year in range(FITTING + SETTLING + AVERAGING):
        nudges = torch.zeros(365, wet.sum())
        for k, day in enumerate(days):
            modes = Weather.evolve(modes, torch.randn(modes.shape), DAY)
            air, wind = weather.disturb(modes, daily["t2m"][k], daily["ws10"][k])
            flux = seasonal(correction, calendar.phase(day + DAY // 2))
            if year < FITTING:
                heat = physics.WATER * physics.THICKNESS[0] * (target_sst[k] - temperature[:, 0].mean(0))
                surplus = ice.mean(0) - target_ice[k] + COVER * (physics.concentration(ice).mean(0) - 0.92 * cover[k])
                nudges[k] = (heat + physics.FUSION * surplus) / NUDGING
            stepped = physics.advance(
                temperature,
                ice,
                physics.Air(air, wind, suns[k]),
                correction=flux + nudges[k],
                reference=reference,
                seconds=DAY,
            )
            temperature = stepped.temperature
            ice = stepped.volume
            if year >= FITTING + SETTLING:
                fields = torch.cat([temperature, ice[:, None], physics.concentration(ice)[:, None]], 1)
                sums[calendar.month(day) % 12] += fields.mean(0)
        correction += min(1, 2 * (FITTING - year) / FITTING) * (hats / hats.sum(0)).T @ nudges
        print(f"year {year}: nudging {nudges.square().mean().sqrt():.1f} W m-2, SST {temperature[:, 0].mean():.3f} K")

    def everywhere(values: torch.Tensor) -> np.ndarray:
        out = np.full((*values.shape[:-1], OCEAN.cells), np.nan)
        out[..., wet] = values
        return out

    lengths = torch.tensor(np.diff([calendar.month_start(12 * 1970 + month) for month in range(13)]) // DAY)
    state = everywhere(sums / (AVERAGING * lengths[:, None, None]))
    tables = {
        "correction": (("node",), everywhere(correction), 0.1, {"units": "W m-2"}),
        "reference": (("depth",), everywhere(reference), 0.01, {"units": "K"}),
    }
    write(
        "slab-correction",
        OCEAN,
        tables,
        None,
        physics.DEPTH[1:],
        source="Fitted to OISST; the reference is from the World Ocean Atlas.",
    )
    spun_up = {
        "thetao": (("time", "depth"), state[:, :4], 0.005, {}),
        "sit": (("time",), state[:, 4], 0.002, {}),
        "sic": (("time",), state[:, 5], 0.002, {}),
    }
    write(
        "slab-state",
        OCEAN,
        spun_up,
        YEAR,
        physics.DEPTH,
        source="Model output, not observations: the slab's own mean year.",
    )


if __name__ == "__main__":
    main()
