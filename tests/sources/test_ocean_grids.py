"""Ocean models' own grids: curvilinear, unstructured and projected."""

import os
import shutil
import subprocess

import healpy
import numpy as np
import pyproj
import pytest
import xarray as xr
from scipy.spatial import ConvexHull, SphericalVoronoi
from scipy.spatial.transform import Rotation

import esmdriver
from esmdriver.coupler.regridded_field import RegriddedField
from esmdriver.errors import InputError
from esmdriver.grids import mesh, overlap
from esmdriver.grids.shapes import named_grid
from esmdriver.namelist.regions import Region
from esmdriver.sources import irregular, regions
from helpers import Probe, case, dataset, days, stream

NORTH, EAST = {"units": "degrees_north"}, {"units": "degrees_east"}
HERE = {"processes": 1}
TILT = Rotation.from_euler("yz", [35, 20], degrees=True)
STEREOGRAPHIC = {
    "grid_mapping_name": "polar_stereographic",
    "straight_vertical_longitude_from_pole": -45.0,
    "latitude_of_projection_origin": 90.0,
    "standard_parallel": 70.0,
    "semi_major_axis": 6378273.0,
    "inverse_flattening": 298.279411123064,
}


def vectors(lat, lon):
    return healpy.ang2vec(np.ravel(lon), np.ravel(lat), lonlat=True).reshape(*np.shape(lat), 3)


def places(points):
    lon, lat = healpy.vec2ang(points.reshape(-1, 3), lonlat=True)
    return lat.reshape(points.shape[:-1]), lon.reshape(points.shape[:-1])


def smooth(lat, lon):
    x, y, z = np.moveaxis(vectors(lat, lon), -1, 0)
    return 288 + 5 * z + 5 * x * y


def tilted(step=6):
    """A lat-lon grid whose poles are moved, with `tos` and corners as CMIP has them."""

    def turned(lat, lon):
        points = vectors(*np.meshgrid(lat, lon, indexing="ij"))
        return places(TILT.apply(points.reshape(-1, 3)).reshape(points.shape))

    lat, lon = turned(np.arange(-90 + step / 2, 90, step), np.arange(step / 2, 360, step))
    nodes = turned(np.arange(-90, 91, step), np.arange(0, 361, step))
    lat_bnds, lon_bnds = (np.stack([x[:-1, :-1], x[:-1, 1:], x[1:, 1:], x[1:, :-1]], -1) for x in nodes)
    return xr.Dataset(
        {
            "tos": (("time", "j", "i"), smooth(lat, lon)[None], {"units": "K"}),
            "lat_bnds": (("j", "i", "corner"), lat_bnds),
            "lon_bnds": (("j", "i", "corner"), lon_bnds),
        },
        {
            "time": days(1),
            "lat": (("j", "i"), lat, NORTH | {"bounds": "lat_bnds"}),
            "lon": (("j", "i"), lon, EAST | {"bounds": "lon_bnds"}),
        },
    )


def without_corners(data):
    data = data.drop_vars(["lat_bnds", "lon_bnds"]).copy(deep=True)
    del data.lat.attrs["bounds"], data.lon.attrs["bounds"]
    return data


def unstructured(corners):
    """As ICON writes it, from the corners `(cell, corner, 3)`."""
    lat, lon = places(np.nanmean(corners, 1))
    clat, clon = np.radians(np.where(np.isnan(corners[..., 0]), np.nan, places(np.nan_to_num(corners, nan=1))))
    coords = {
        "time": days(1),
        "clat": ("ncells", np.radians(lat), {"units": "radian", "standard_name": "latitude", "bounds": "clat_bnds"}),
        "clon": ("ncells", np.radians(lon), {"units": "radian", "standard_name": "longitude", "bounds": "clon_bnds"}),
    }
    bounds = {"clat_bnds": (("ncells", "vertices"), clat), "clon_bnds": (("ncells", "vertices"), clon)}
    return xr.Dataset({"tos": (("time", "ncells"), smooth(lat, lon)[None], {"units": "K"}), **bounds}, coords)


def scattered(count=1500):
    turn = np.arange(count)
    return vectors(np.degrees(np.arcsin((2 * turn + 1) / count - 1)), turn * 137.50776 % 360)


def triangles():
    """They run either way round."""
    return unstructured(scattered()[ConvexHull(scattered()).simplices])


def hexagons():
    """Some have five or seven corners, and missing values for the rest."""
    cells = SphericalVoronoi(scattered())
    cells.sort_vertices_of_regions()
    corners = np.full((len(cells.regions), max(map(len, cells.regions)), 3), np.nan)
    for row, region in zip(corners, cells.regions):
        row[: len(region)] = cells.vertices[region]
    return unstructured(corners)


def polar(values=smooth, coordinates=False, times=1):
    """NSIDC's northern grid, at 100 km. EPSG's definition of it gives the places."""
    x, y = np.arange(-3800.0, 3750, 100), np.arange(5800.0, -5350, -100)
    to_degrees = pyproj.Transformer.from_crs("EPSG:3411", "+proj=longlat +ellps=WGS84", always_xy=True)
    lon, lat = to_degrees.transform(*np.meshgrid(1e3 * x, 1e3 * y))
    coords = {
        "time": days(times),
        "ygrid": ("y", y, {"standard_name": "projection_y_coordinate", "units": "km"}),
        "xgrid": ("x", x, {"standard_name": "projection_x_coordinate", "units": "km"}),
    }
    if coordinates:
        coords |= {"latitude": (("y", "x"), lat, NORTH), "longitude": (("y", "x"), lon, EAST)}
    tos = ("time", "y", "x"), np.stack([values(lat, lon)] * times), {"units": "K", "grid_mapping": "crs"}
    return xr.Dataset({"tos": tos, "crs": ((), b"", STEREOGRAPHIC)}, coords)


def saved(data):
    path = f"{len(os.listdir())}.nc"
    data.to_netcdf(path)
    return path


def regridded(data, target="hpx8", everywhere=False, name="sst", **source):
    """The values on the target, and the wet share of each cell."""
    probe, grid = Probe({"path": saved(data), **source}), named_grid(target)
    time = probe.calendar.parse("2001-01-01")
    regridded = RegriddedField(
        probe.source_field(name), grid, np.full(grid.cells, everywhere), None, time, time, fill=True
    )
    return regridded.read(time, time)[0].numpy(), regridded.remapping.wet_share


def error(values, target="hpx8"):
    return abs(values - smooth(named_grid(target).lat, named_grid(target).lon))


def grid_of(data):
    return Probe({"path": saved(data)}).source_field("sst").series.grid


@pytest.mark.parametrize("make", [tilted, triangles, hexagons])
@pytest.mark.parametrize("target", ["hpx8", "5deg"])
def test_cells_with_corners_tile_the_target_and_keep_the_integral(make, target):
    data = make()
    values, share = regridded(data, target)
    source = grid_of(data)
    np.testing.assert_allclose(share, 1, atol=1e-3)
    assert source.area.sum() == pytest.approx(4 * np.pi)
    assert (values - 288) @ named_grid(target).area == pytest.approx(
        (data.tos.values.ravel() - 288) @ source.area, abs=1e-3
    )
    assert error(values, target).max() < 0.4


@pytest.mark.parametrize("target", ["hpx2", "30deg"])
def test_shared_areas_match_a_count_of_small_pixels(target):
    """The tilted grid's cells are told by turning each pixel back. Only its meridians are great circles."""
    pixels = np.transpose(healpy.pix2vec(128, np.arange(12 * 128**2), nest=True))
    lat, lon = places(pixels)
    cell = np.arange(len(lat)) // 64**2 if target == "hpx2" else ((lat + 90) // 30 * 12 + lon // 30).astype(int)
    within = places(TILT.inv().apply(pixels))[1] < 132
    data = tilted()
    data.tos[..., 22:] = np.nan
    np.testing.assert_allclose(regridded(data, target)[1], np.bincount(cell, within) / np.bincount(cell), atol=0.012)


@pytest.mark.skipif(not shutil.which("cdo"), reason="cdo is not installed")
@pytest.mark.parametrize("make", [tilted, triangles])
def test_noise_with_land_agrees_with_cdo(make):
    data, random = make(), np.random.default_rng(0)
    data.tos[:] = np.where(random.random(data.tos.shape) < 0.2, np.nan, random.uniform(280, 300, data.tos.shape))
    values, _ = regridded(data, "10deg")
    subprocess.run(["cdo", "-s", "remapcon,global_10", saved(data), "out.nc"], check=True, capture_output=True)
    np.testing.assert_allclose(values, np.roll(xr.load_dataset("out.nc").tos[0], 18, 1).ravel(), atol=0.03)


@pytest.mark.parametrize(("corners", "masked"), [(True, "halo"), (False, "interior"), (True, "neither")])
def test_halos_and_the_fold_count_once(corners, masked):
    plain = tilted() if corners else without_corners(tilted())
    plain = plain.isel(j=slice(0, 26))
    folded = xr.concat([plain, plain.isel(j=[-1], i=slice(None, None, -1))], "j", data_vars="minimal")
    data = folded.isel(i=[59, *range(60), 0]).copy(deep=True)
    data["lon"] = data.lon.copy(data=data.lon.values + 360 * (np.arange(62) == 61))
    if masked == "halo":
        data.tos[:, -1] = data.tos[..., 0] = np.nan
    elif masked == "interior":
        data.tos[:, -2, 5:9] = np.nan
    else:
        data.tos[..., -1] = 273.15  # Some halos are never filled.
    np.testing.assert_allclose(regridded(data), regridded(plain), rtol=1e-6)


@pytest.mark.parametrize(("corners", "filler"), [(True, np.nan), (True, 0), (False, -1), (False, 9.97e36)])
def test_a_block_of_land_without_coordinates(corners, filler):
    data = tilted() if corners else without_corners(tilted())
    data.tos[:, 10:13, 20:24] = np.nan
    for name in {"lat", "lon", "lat_bnds", "lon_bnds"} & set(data.variables):
        data[name].values[10:13, 20:24] = filler
    values, share = regridded(data, everywhere=True)
    assert error(values)[share > 0.99].max() < 0.3 and error(values).max() < 2
    assert 4 < (1 - share).sum() < 9  # The block has the area of 7.7 pixels.


@pytest.mark.parametrize("fault", ["crossed", "border", "stray", "shifted"])
def test_faulty_corners_leave_no_hole_and_move_no_value(fault):
    data = tilted()
    if fault == "crossed":
        data = data.isel(corner=[0, 1, 3, 2])
    elif fault == "border":
        data.lat_bnds[:, 0] = data.lon_bnds[:, 0] = 0
    elif fault == "stray":
        data.lon_bnds[14, 5, 2] += 100
    else:
        data.lon_bnds[:] += 40
    values, share = regridded(data)
    assert error(values).max() < 0.3
    np.testing.assert_allclose(share, 1, atol=0.05)


@pytest.mark.parametrize("target", ["hpx32", "3deg"])
def test_without_corners_a_fine_target_gets_the_nearest_cell(target):
    data, grid = without_corners(tilted(12)), named_grid(target)
    values, share = regridded(data, target)
    nearest = (grid.xyz @ vectors(data.lat, data.lon).reshape(-1, 3).T).argmax(1)
    assert (abs(values - data.tos.values.ravel()[nearest]) < 1e-4).mean() > 0.6
    assert (share == 1).all() and error(values, target).max() < 1.2


def test_without_corners_a_coarse_target_gets_the_mean():
    data = without_corners(tilted(3))
    data.tos[:] = 280 + 10 * (np.indices(data.tos.shape).sum(0) % 2)
    assert abs(regridded(data, "hpx2")[0] - 285).max() < 0.3


def test_pop_has_two_sets_of_coordinates():
    data = without_corners(tilted()).rename(lat="TLAT", lon="TLONG")
    expected, _ = regridded(data)
    both = xr.Dataset(coords={"ULAT": data.TLAT.variable.copy(data=data.TLAT * 0.97), "ULONG": data.TLONG.variable})
    both = both.merge(data)
    with pytest.raises(InputError, match="could lie at ULAT or at TLAT"):
        regridded(both)
    both.tos.encoding["coordinates"] = "TLONG TLAT time"
    np.testing.assert_array_equal(regridded(both)[0], expected)


@pytest.mark.parametrize(("long_name", "linked"), [("h point nominal latitude", None), ("tcell latitude", "geolat_t")])
def test_moms_axes_are_only_nominal(long_name, linked):
    data = without_corners(tilted()).rename(lat="geolat", lon="geolon", j="yh", i="xh")
    data["yh"] = "yh", np.arange(-87.0, 90, 6), NORTH | {"long_name": long_name}
    data["xh"] = "xh", np.arange(-297.0, 60, 6), EAST
    expected, _ = regridded(data.reset_coords())
    assert error(expected).max() < 0.3
    data.drop_vars(["tos", "time"]).to_netcdf("static.nc")
    bare = data.drop_vars(["geolat", "geolon"])
    bare.tos.encoding["coordinates"] = linked
    with pytest.raises(InputError, match=r"only nominal.*'grid_file'"):
        regridded(bare)
    np.testing.assert_array_equal(regridded(bare, grid_file="static.nc")[0], expected)


def test_icon_with_only_its_sea_cells_and_its_grid_in_another_file():
    data = triangles()
    data = data.isel(ncells=vectors(np.degrees(data.clat), np.degrees(data.clon))[:, 0] < 0.98)
    expected, share = regridded(data, everywhere=True)
    assert (share < 1e-6).any() and error(expected).max() < 1.5
    grid = data.drop_vars(["tos", "time"]).rename(ncells="cell")
    grid.clat.attrs["standard_name"], grid.clon.attrs["standard_name"] = "grid_latitude", "grid_longitude"
    grid.to_netcdf("icon_grid.nc")
    bare = data[["tos"]].reset_coords(drop=True)
    with pytest.raises(InputError, match="'grid_file'"):
        regridded(bare)
    np.testing.assert_array_equal(regridded(bare, grid_file="icon_grid.nc")[0], expected)
    with pytest.raises(InputError, match="no latitude for each cell"):
        regridded(bare.isel(ncells=slice(9, None)), grid_file="icon_grid.nc")
    with pytest.raises(InputError, match="observations at points"):
        regridded(data.assign_attrs(featureType="timeSeries"))


def test_land_that_holds_zeros_needs_a_mask():
    data = tilted()
    sea = data.lat < 40
    expected = regridded(data.assign(tos=data.tos.where(sea)))
    data["tos"] = (data.tos - 273.15).where(sea, 0).assign_attrs(units="degC")
    with pytest.raises(InputError, match=r"exactly 0 in .* 'mask'"):
        regridded(data)
    xr.Dataset({"tmask": (("t", "y", "x"), sea.values[None].astype("i1"))}).to_netcdf("mesh_mask.nc")
    np.testing.assert_allclose(regridded(data, mask={"sea": "tmask", "path": "mesh_mask.nc"}), expected, rtol=1e-6)


def test_vectors_must_be_marked_eastward_and_northward():
    data = tilted()
    east, north = -np.sin(np.radians(data.lon)), -np.sin(np.radians(data.lat)) * np.cos(np.radians(data.lon))
    data["uas"], data["vas"] = ((0 * data.tos + part).assign_attrs(units="m s-1") for part in (east, north))
    with pytest.raises(InputError, match="not marked as eastward"):
        regridded(data, name="u10")
    data.uas.attrs["standard_name"], data.vas.attrs["standard_name"] = "eastward_wind", "northward_wind"
    assert abs(regridded(data, name="u10")[0] + np.sin(np.radians(named_grid("hpx8").lon))).max() < 0.02


@pytest.mark.parametrize("coordinates", [False, True])
def test_polar_stereographic(coordinates):
    data, grid = polar(coordinates=coordinates), named_grid("hpx16")
    values, share = regridded(data, "hpx16")
    assert grid_of(data).corners is not None
    np.testing.assert_allclose(share[grid.lat > 60], 1, atol=1e-3)
    assert error(values, "hpx16")[share > 0.999].max() < 0.03 and not share[grid.lat < 25].any()
    with pytest.raises(InputError, match="does not cover"):
        regridded(data, everywhere=True)


def test_a_doubtful_projection_is_refused_unless_the_file_has_coordinates():
    for attrs, message in [
        (STEREOGRAPHIC | {"proj4text": "+proj=stere +lat_0=90 +lat_ts=70 +lon_0=135"}, "two different projections"),
        ({"grid_mapping_name": "polar_stereographic"}, "incomplete"),
    ]:
        with pytest.raises(InputError, match=message):
            regridded(polar().assign(crs=((), 0, attrs)))
        values, share = regridded(polar(coordinates=True).assign(crs=((), 0, attrs)))
        assert error(values)[share > 0.999].max() < 0.1


def test_a_rotated_pole():
    lat, lon = np.arange(-20.0, 21, 2), np.arange(-20.0, 21, 2)
    points = vectors(*np.meshgrid(lat, lon, indexing="ij"))
    true = places(Rotation.from_euler("yz", [-50, 10], degrees=True).apply(points.reshape(-1, 3)).reshape(points.shape))
    data = dataset(days(1), lat, lon, sst=smooth(*true)[None])
    data.lat.attrs = {"standard_name": "grid_latitude", "units": "degrees"}
    data.lon.attrs = {"standard_name": "grid_longitude", "units": "degrees"}
    pole = {"grid_north_pole_latitude": 40.0, "grid_north_pole_longitude": -170.0}
    data["pole"] = (), 0, {"grid_mapping_name": "rotated_latitude_longitude", **pole}
    data.sst.attrs["grid_mapping"] = "pole"
    values, share = regridded(data)
    assert error(values)[share > 0.999].max() < 0.05


def test_masks_on_and_for_other_grids():
    polar(lambda lat, lon: 1.0 * (lat > 65)).rename(tos="arctic").to_netcdf("arctic.nc")
    cells = triangles()
    cells.drop_vars(["tos", "time"]).assign(arctic=("ncells", 1.0 * (np.degrees(cells.clat.values) > 65))).to_netcdf(
        "icon.nc"
    )
    dataset(days(1), np.arange(-87.5, 90, 5), arctic=(np.arange(36) > 30)[None, :, None]).to_netcdf("regular.nc")
    for grid in (named_grid("hpx16"), grid_of(tilted()), grid_of(without_corners(tilted()))):
        for path in ("arctic.nc", "icon.nc", "regular.nc"):
            weight = regions.at_centres(Region(mask=path), grid)
            assert weight[grid.lat > 77].min() > 0.999 and not weight[grid.lat < 53].any()
            assert weight @ grid.area == pytest.approx(2 * np.pi * (1 - np.sin(np.radians(65))), rel=0.06)


def test_a_run_starts_from_a_curvilinear_state_with_a_sea_floor():
    data = tilted().rename(tos="thetao")
    data["thetao"] = (data.thetao - 273.15).expand_dims(depth=[5.0, 50, 500], axis=1).copy().assign_attrs(units="degC")
    data.depth.attrs = {"units": "m", "positive": "down"}
    data.thetao[:, 2, 10:12] = np.nan
    ocean = {"type": "column", "grid": "hpx8", "step": "2d", "initial": {"path": saved(data)}}
    out = esmdriver.run(case(ocean, length="2d", history={"out": stream("thetao", time="instant")}, compute=HERE))[
        "out"
    ]
    warming = np.arange(1, 4)[:, None]
    assert np.nanmax(error(out.thetao.values[0, 0] - warming)) < 0.8


def test_a_hemisphere_is_the_truth_for_its_region_and_can_be_prepared():
    """The truth is 1 K warmer than the run north of 60 degrees, and 3 K elsewhere."""
    truth = saved(polar(lambda lat, lon: np.where(lat > 60, 281.0, 283), times=4))
    ocean, history = {"type": "echo", "grid": "hpx8", "imports": "sst"}, {"out": stream("sst", time="instant")}
    forcing = {
        "path": saved(
            tilted().isel(time=[0] * 4).assign_coords(time=days(4)).assign(tos=lambda data: 0 * data.tos + 280)
        )
    }
    esmdriver.run(case(ocean, forcing, length="2d", history=history, compute=HERE))
    arctic = {"arctic": {"mask": saved(polar(lambda lat, lon: 1.0 * (lat > 72)))}}
    scores = esmdriver.score("run", truth, regions=arctic, measures=["rmse"], compute=HERE)
    np.testing.assert_allclose(scores.rmse.sel(forecast="model"), 1, rtol=1e-4)

    model = {"type": "dlesym", "grid": "hpx8", "frame": "1d", "fields": ["sst"], "forcing": []}
    period = {"start": "2001-01-01", "stop": "2001-01-03"}
    esmdriver.prepare(
        {"model": model, "prepare": {"output": "set.zarr", "states": {"path": truth}, **period}, "compute": HERE}
    )
    prepared = xr.open_zarr("set.zarr").sst.compute()
    assert (prepared[..., prepared.lat > 70] == 281).all() and prepared[..., prepared.lat < 25].isnull().all()


def test_a_second_process_computes_nothing(monkeypatch):
    expected = regridded(tilted(10))
    irregular._grids.clear()
    overlap.overlap.cache_clear()
    monkeypatch.setattr(mesh, "_survey", None)
    monkeypatch.setattr(overlap, "polygon_overlap", None)
    np.testing.assert_array_equal(regridded(tilted(10)), expected)


def test_cesm_agrees_with_cdo(shared):
    if not shutil.which("cdo"):
        pytest.skip("cdo is not installed")
    path = next((shared / "data/ocean").glob("tos_Omon_CESM2*"))
    subprocess.run(["cdo", "-s", "remapcon,global_5", path, "out.nc"], check=True, capture_output=True)
    expected = np.roll(xr.load_dataset("out.nc", decode_times=False).tos[0], 36, 1).ravel() + 273.15
    probe, grid = Probe({"path": path}, "2000-01-01", "2000-02-01"), named_grid("5deg")
    month = [probe.calendar.parse(date) for date in ("2000-01-01", "2000-02-01")]
    regridded = RegriddedField(probe.source_field("sst"), grid, np.isfinite(expected), None, *month)
    values = np.where(regridded.remapping.wet_share > 0, regridded.read(*month)[0], np.nan)
    np.testing.assert_allclose(values, expected, atol=0.005)
