"""A point as a region."""

import numpy as np
import pytest

import esmdriver
from esmdriver import InputError
from esmdriver.grids.mesh import make_mesh
from esmdriver.grids.overlap import _healpix_with_latlon
from esmdriver.grids.points import cell_at
from esmdriver.grids.shapes import Healpix, LatLon, Reduced, named_grid, regular_axis
from esmdriver.namelist import text
from esmdriver.namelist.regions import Region
from esmdriver.namelist.values import validate
from helpers import case, daily_wind, stream

PAPA = {"lat": 50, "lon": -145}
SIBERIA = {"lat": 55, "lon": 95}
NEAREST = r"The sea cell nearest to the point \{lat: 55, lon: 95\} is at \{lat: [-\d.]+, lon: [-\d.]+\}"


def region(**keys):
    return validate(Region, text.from_mapping(keys))


def slab(grid="10deg", directory="run", **more):
    ocean = {"type": "slab", "grid": grid, "step": "2d", "weather": 5}
    more.setdefault("history", {"all": stream("sst", every="2d")})
    return esmdriver.run(case(ocean, "climatology", directory, "2d", **more))


def test_a_point_is_in_the_healpix_pixel_that_a_tiny_box_round_it_overlaps():
    grid = Healpix(4)
    for lat, lon in np.random.default_rng(0).uniform([-89.9, -360], [89.9, 360], (60, 2)):
        box = LatLon.box(lat - 1e-3, lat + 1e-3, lon - 1e-3, lon + 1e-3)
        assert cell_at(grid, lat, lon) == _healpix_with_latlon(grid, box).toarray().argmax()


def test_each_centre_is_in_its_own_cell():
    reduced = Reduced(regular_axis(-90, 90, 4), np.array([4, 8, 8, 4]))
    for grid in (Healpix(1), Healpix(4), named_grid("30deg"), reduced):
        assert [cell_at(grid, lat, lon - 360) for lat, lon in zip(grid.lat, grid.lon)] == list(range(grid.cells))


def test_edges_poles_and_places_beyond_a_grid():
    grid = named_grid("10deg")
    for point, centre in {(50, -140): (55, 225), (90, 360): (85, 5), (-90, 0): (-85, 5)}.items():
        cell = cell_at(grid, *point)
        assert (grid.lat[cell], grid.lon[cell]) == centre
    assert [cell_at(Healpix(1), lat, 100) for lat in (90, -90)] == [1, 9]
    assert cell_at(LatLon.box(0, 10, 350, 10), 5, 5) == 0
    assert cell_at(LatLon.box(0, 10, 350, 10), 5, 15) is None


def test_on_a_mesh_the_corners_decide():
    lat, lon = np.meshgrid([0.5, 2.5], [0.5, 1.5], indexing="ij")
    heights = np.array([0.5, 1.5])[:, None, None]
    corners = np.stack([lat[..., None] + heights * [-1, -1, 1, 1], lon[..., None] + [-0.5, 0.5, 0.5, -0.5]])
    mesh, _ = make_mesh(lat, lon, corners, "the mesh")
    assert [cell_at(mesh, lat, 1.2) for lat in (0.9, 1.1, 4.1)] == [1, 3, None]


def test_a_point_and_a_box_are_resolved_as_they_were_written():
    assert region(**PAPA).resolved() == PAPA | {"taper": 0}
    assert region(**region(**PAPA).resolved()).point == (50, -145)
    assert region(name="nino3").resolved() == {"lat": [-5, 5], "lon": [-150, -90], "taper": 0}
    for keys in ({"lat": 50}, {"lat": 50, "lon": [0, 10]}, PAPA | {"taper": 2}, PAPA | {"mask": "mask.nc"}):
        with pytest.raises(InputError, match="a point"):
            region(**keys)


def test_a_list_of_one_is_a_number_and_errors_name_what_was_written():
    assert region(lat=[50], lon=[-145]).point == (50, -145)
    for lat, message in [
        ([50], "For a point, give one number for each"),
        ([], "lat: give two numbers for a box, or one for a point, and not 0"),
        ([1, 2, 3], "lat: give two numbers for a box, or one for a point, and not 3"),
        (91, "lat: this should be less than or equal to 90, not '91'"),
        ([0, 91], "lat.1: "),
    ]:
        with pytest.raises(InputError, match=message):
            region(lat=lat, lon=[10, 20])


@pytest.mark.parametrize("grid", ["10deg", "hpx4"])
def test_a_point_in_indices_streams_scores_and_comparisons(grid):
    history = {
        "all": stream("sst", every="2d"),
        "cut": stream("sst", every="2d", region=PAPA),
        "index": {"indices": ["papa"], "every": "2d", "members": True},
    }
    run = slab(grid, history=history, diagnostics={"papa": {"field": "sst", "region": PAPA}})
    cell = cell_at(named_grid(grid), 50, -145)
    sst = run["all"].sst.values.ravel()[cell]
    assert run["cut"].sst.values.item() == sst
    assert run["index"].papa.values.item() == pytest.approx(sst, rel=1e-6)
    centre = run["cut"].lat.values.item(), run["cut"].lon.values.item()
    assert "latitude {:g}, longitude {:g}".format(*centre) in run["index"].papa.comment

    slab(grid, "first")
    slab(grid, "second", edits=[{"fields": "t2m", "add": 5, "region": "north_pacific"}])
    truth = {"type": "climatology", "path": "builtin:slab-state"}
    assert esmdriver.score("first", truth=truth, regions={"papa": PAPA})
    assert esmdriver.compare("first", "second", regions=["papa={lat: 50, lon: -145}"])
    with pytest.raises(InputError, match=NEAREST):
        esmdriver.score("first", truth=truth, regions={"land": SIBERIA})
    with pytest.raises(InputError, match=NEAREST):
        esmdriver.compare("first", "second", regions={"land": SIBERIA})


@pytest.mark.parametrize(
    "keys",
    [
        {"history": {"out": stream("sst", every="2d", region=SIBERIA)}},
        {
            "history": {"out": {"indices": "x", "every": "2d"}},
            "diagnostics": {"x": {"field": "sst", "region": SIBERIA}},
        },
    ],
)
def test_a_point_on_land_is_refused_with_the_nearest_sea(keys):
    with pytest.raises(InputError, match=NEAREST):
        slab(**keys)


def test_an_edit_at_a_point_is_refused_and_a_box_gives_the_full_amount():
    def run(region):
        edits = [{"fields": "ws10", "add": 3, "region": region}]
        ocean = {"type": "bucket", "grid": "60deg"}
        return esmdriver.run(case(ocean, daily_wind([4, 4]), length="1d", edits=edits, history={"out": stream("ws10")}))

    with pytest.raises(InputError, match=r"cannot be a point.*covers the model's cell"):
        run(PAPA)
    wind = run({"lat": [30, 90], "lon": [180, 240]})["out"].ws10
    assert wind.sel(lat=60, lon=210).values.item() == pytest.approx(7)
