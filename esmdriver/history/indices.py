"""The built-in indices, written as the diagnostics of a namelist are."""

ICE_EDGE = 0.15  # The concentration from which a cell counts as covered by ice.


def _nino(region: str, number: str) -> dict[str, object]:
    return {"field": "sst", "region": region, "long_name": f"Nino {number} SST"}


def _ice_area(region: str, long_name: str) -> dict[str, object]:
    return {"field": "sic", "region": region, "total": True, "long_name": long_name}


INDICES: dict[str, dict[str, object]] = {
    "global_sst": {"field": "sst", "long_name": "global mean SST"},
    "nino12": _nino("nino12", "1+2"),
    "nino3": _nino("nino3", "3"),
    "nino34": _nino("nino34", "3.4"),
    "nino4": _nino("nino4", "4"),
    "ice_extent_north": _ice_area("north", "Arctic sea ice extent") | {"at_least": ICE_EDGE},
    "ice_extent_south": _ice_area("south", "Antarctic sea ice extent") | {"at_least": ICE_EDGE},
    "ice_area_north": _ice_area("north", "Arctic sea ice area"),
    "ice_area_south": _ice_area("south", "Antarctic sea ice area"),
}
