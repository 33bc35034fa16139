"""Streams and members that are added to a run which has begun."""

from pathlib import Path

import pytest

import esmdriver
from esmdriver import InputError
from helpers import assert_same, case, stream

SLAB = {"type": "slab", "grid": "hpx2"}
FIRST = {"out": stream("sst", every="3d")}
MORE = {"history": FIRST | {"ice": stream("sic", "warm", every="5d")}}
MORE["diagnostics"] = {"warm": {"field": "sst", "anomaly": "climatology"}}


def slab(directory="run", **more):
    return case(SLAB, "climatology", directory, **{"members": 2, "history": FIRST} | more)


@pytest.mark.parametrize("length", ["8d", "12d"])
def test_a_stream_is_filled_from_the_start(length):
    esmdriver.run(slab("whole", length=length, **MORE))
    esmdriver.run(slab())
    esmdriver.run(slab(length=length, **MORE))
    assert_same("whole", "run")
    assert not list(Path("run").glob(".replay*"))
    for directory in ("whole", "run"):
        esmdriver.run(slab(directory, length="16d", **MORE))
    assert_same("whole", "run")


@pytest.mark.parametrize(("before", "processes"), [(1, 1), (2, 2)])
def test_members_are_added(before, processes):
    history = {"out": {"variables": ["sst"], "indices": ["nino34"], "every": "3d"}}
    esmdriver.run(slab("whole", members=5, history=history))
    esmdriver.run(slab(members=before, history=history))
    esmdriver.run(slab(members=5, history=history, compute={"processes": processes}))
    assert_same("whole", "run")


def test_a_campaign_takes_a_stream():
    keys = {"start": ["2001-01-01", "2001-02-01"], "compute": {"processes": 1}}
    esmdriver.run(slab(**keys))
    assert esmdriver.run(slab(**keys, **MORE))["ice"].sic.max("cell").notnull().all()


def test_coupled_members_take_a_stream_and_no_members():
    namelist = case("flock", members=2, history={"out": stream("place")})
    esmdriver.run(namelist)
    with pytest.raises(InputError, match="affect each other"):
        esmdriver.run(namelist, ["ensemble.members=3"])
    namelist["history"]["slow"] = stream("place", every="4d")
    assert esmdriver.run(namelist)["slow"].place.notnull().all()


def test_a_run_that_does_not_repeat_is_left_as_it_is(monkeypatch):
    namelist = case("bucket", "climatology", history={"out": stream("level")})
    esmdriver.run(namelist, ["run.directory=copy"])
    esmdriver.run(namelist)
    monkeypatch.setenv("TOY", "remember")
    with pytest.raises(InputError, match="does not give the state"):
        esmdriver.run(namelist, ["ensemble.members=2"])
    assert_same("copy", "run")
    assert esmdriver.run(namelist).finished
