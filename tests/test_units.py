"""Units, as real files spell them."""

import os
import sys

import pytest

from esmdriver import fields
from esmdriver.errors import InputError


@pytest.mark.parametrize(
    ("source", "target", "scale", "offset"),
    [
        ("degrees_C", "K", 1, 273.15),
        ("Deg C", "K", 1, 273.15),
        (" Kelvin ", "degC", 1, -273.15),
        ("fahrenheit", "degF", 1, 0),
        ("percent", "1", 0.01, 0),
        ("PSU", "1e-3", 1, 0),
        ("g/kg", "1e-3", 1, 0),
        ("cm s**-1", "m s-1", 0.01, 0),
        ("m²/s²", "m2 s-2", 1, 0),
        ("millibars", "Pa", 100, 0),
        ("# cm-3", "m-3", 1e6, 0),
        ("nanoseconds", "s", 1e-9, 0),
    ],
)
def test_scale_and_offset(source, target, scale, offset):
    assert fields.conversion(source, target, "x") == (scale, offset)


@pytest.mark.parametrize("units", ["", " ", "-", "unknown", "Numeric", "00:05:00", "days since 2001-01-01", "m"])
def test_what_is_not_a_fraction_is_refused(units):
    assert not fields.measures(units, "1")
    with pytest.raises(InputError, match="x has the units"):
        fields.conversion(units, "1", "x")


def test_the_environment_does_not_choose_the_database(monkeypatch):
    monkeypatch.setenv("UDUNITS2_XML_PATH", "missing.xml")
    for name in ("gimli", "gimli._api"):  # It loads the database when it is imported.
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert fields._unit_system.__wrapped__().database.endswith("udunits2.xml")
    assert os.environ["UDUNITS2_XML_PATH"] == "missing.xml"
