"""Checkpoints that fme writes, with random weights, against fme's own inference."""

import datetime
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
import yaml

import esmdriver
from esmdriver import InputError
from esmdriver.testing import check_component
from helpers import assert_same, case, stream

pytest.importorskip("fme")

from fme.ace.stepper.single_module import StepperConfig
from fme.core.coordinates import DepthCoordinate, HybridSigmaPressureCoordinate, LatLonCoordinates
from fme.core.dataset.data_typing import VariableMetadata
from fme.core.dataset_info import DatasetInfo
from fme.core.distributed import Distributed
from fme.core.spatial_mask_provider import SpatialMaskProvider

LAT, LON = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(8)[0])).astype("f4"), np.arange(-180, 180, 22.5, "f4")
GRID = LatLonCoordinates(lat=torch.tensor(LAT), lon=torch.tensor(LON))
SEA = np.random.default_rng(1).random((8, 16)) < np.array([0.8, 0.5])[:, None, None]
# Each variable's mean, deviation and units.
ABOUT = {
    "PRESsfc": (1e5, 500, "Pa"),
    "specific_total_water_0": (5e-3, 5e-4, "kg/kg"),
    "surface_temperature": (288, 5, "K"),
    "TMP2m": (287, 5, "K"),
    "UGRD10m": (0, 5, "m/s"),
    "VGRD10m": (0, 5, "m/s"),
    "DSWRFtoa": (340, 50, "W/m**2"),
    "HGTsfc": (300, 100, "m"),
    "global_mean_co2": (4e-4, 1e-5, "mole fraction, dry"),
    "ocean_fraction": (0.5, 0.3, ""),
    "sea_ice_fraction": (0.1, 0.1, "fraction"),
    "sst": (290, 3, "K"),
    "thetao_0": (15, 3, "degC"),
    "thetao_1": (10, 2, "degC"),
}
AIR = ["PRESsfc", "specific_total_water_0", "surface_temperature"]
AIR_FORCING = ["DSWRFtoa", "HGTsfc", "global_mean_co2", "ocean_fraction", "sea_ice_fraction"]
OCEAN = ["sst", "thetao_0", "thetao_1"]


def stepper(inputs, outputs, hours, builder, masked=False, **more):
    names = {*inputs, *outputs}
    moments = {key: {name: float(ABOUT[name][k]) for name in names} for k, key in enumerate(("means", "stds"))}
    step = {"builder": builder, "in_names": inputs, "out_names": outputs, "normalization": {"network": moments}, **more}
    masking = (
        {"input_masking": {"mask_value": 0, "fill_value": "mean", "exclude_names_and_prefixes": ["TMP2m"]}}
        if masked
        else {}
    )
    sea = torch.tensor(SEA).float()
    info = DatasetInfo(
        GRID,
        DepthCoordinate(torch.tensor([0.0, 10, 90]), sea.permute(1, 2, 0))
        if masked
        else HybridSigmaPressureCoordinate(torch.zeros(2), torch.tensor([0.0, 1])),
        SpatialMaskProvider({"mask_2d": sea[0], "mask_0": sea[0], "mask_1": sea[1]} if masked else None),
        datetime.timedelta(hours=hours),
        {name: VariableMetadata(ABOUT[name][2] or None, name) for name in names},
    )
    torch.manual_seed(0)
    made = StepperConfig.from_state({"step": {"type": "single_module", "config": step}, **masking}).get_stepper(
        dataset_info=info
    )
    for parameter in made.modules.parameters():  # So that every input, and any noise, matters.
        parameter.data += 0.2 * torch.randn_like(parameter)
    return made


def atmosphere(kind="SphericalFourierNeuralOperatorNet"):
    """With a prescribed sea, a corrector that remembers the air's mass, and forcing from the step's end."""
    builder = {"type": kind, "config": {"embed_dim": 8, "num_layers": 1}}
    more = {
        "ocean": {"surface_temperature_name": "surface_temperature", "ocean_fraction_name": "ocean_fraction"},
        "corrector": {"conserve_dry_air": True},
        "next_step_forcing_names": ["DSWRFtoa"],
    }
    return stepper([*AIR, *AIR_FORCING], [*AIR, "TMP2m", "UGRD10m", "VGRD10m"], 6, builder, **more)


def ocean():
    builder = {"type": "SphericalFourierNeuralOperatorNet", "config": {"embed_dim": 8, "num_layers": 1}}
    return stepper(
        [*OCEAN, "TMP2m"],
        OCEAN,
        24,
        builder,
        True,
        next_step_forcing_names=["TMP2m"],
        corrector={"type": "ocean_corrector", "config": {}},
    )


def write(path, names, hours, count, dim="time"):
    """As fme's datasets are: some variables have no time, one has no space, and the ocean's are NaN on land."""
    random, times = (
        np.random.default_rng(len(path)),
        xr.date_range("2001-01-01", periods=count, freq=f"{hours}h", use_cftime=True),
    )
    data = xr.Dataset(coords={"time": (dim, times), "lat": LAT, "lon": LON})
    for name in names:
        mean, std, units = ABOUT[name]
        dims = {"HGTsfc": ("lat", "lon"), "global_mean_co2": (dim,)}.get(name, (dim, "lat", "lon"))
        values = random.normal(mean, std, [data.sizes[axis] for axis in dims]).astype("f4")
        values = (
            (SEA[0] * np.ones_like(values) * {"o": 0.9, "s": 0.1}[name[0]]).astype("f4")
            if "fraction" in name
            else values
        )
        data[name] = (
            dims,
            np.where(SEA[int(name == "thetao_1")], values, np.nan) if name in OCEAN else values,
            {"units": units},
        )
    for name, mask in {"mask_2d": SEA[0], "mask_0": SEA[0], "mask_1": SEA[1]}.items() if "ocean" in path else ():
        data[name] = ("lat", "lon"), mask.astype("f4")
    Path(path).parent.mkdir(exist_ok=True)
    data.to_netcdf(path)


def air_files():
    write("air/forcing.nc", [*AIR_FORCING, "surface_temperature"], 6, 20)
    write("air.nc", AIR, 6, 1, "sample")


def theirs(main, **config):
    quiet = {"log_to_wandb": False, "log_to_screen": False, "log_to_file": False}
    Path("fme.yaml").write_text(
        yaml.safe_dump({"experiment_dir": "fme", "checkpoint_path": "model.tar", "logging": quiet, **config})
    )
    with Distributed.context():
        main("fme.yaml")


def ours(initial, forcing, *variables, every="6h", length="2d", **more):
    model = {"type": "ace", "checkpoint": "model.tar", "initial": [{"path": path} for path in initial]}
    return case(
        model,
        {"path": forcing},
        length=length,
        history={"out": stream(*variables, every=every, time="instant")},
        **more,
    )


def require_close(got, path, name):
    expected = xr.open_dataset(path, decode_timedelta=False)[name][0]
    got = got.assign_coords(lon=(got.lon + 180) % 360 - 180).sortby("lon").isel(member=0)
    assert expected.std("time").max() > 0.01 * ABOUT[name][1]
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-4 * ABOUT[name][1])


INFERENCE = {"n_forward_steps": 8, "forward_steps_in_memory": 3, "allow_incompatible_dataset": True}


def test_an_atmosphere_agrees_with_fme_also_across_a_restart_and_from_an_older_checkpoint():
    from fme.ace.inference.inference import main

    air_files()
    state = atmosphere().get_state()
    torch.save({"stepper": state}, "model.tar")
    theirs(main, initial_condition={"path": "air.nc"}, forcing_loader={"dataset": {"data_path": "air"}}, **INFERENCE)
    namelist = ours(["air.nc"], "air/*.nc", *AIR, "t2m")
    esmdriver.run(namelist, ["run.length=18h"])
    out = esmdriver.run(namelist)["out"]
    for name in AIR:
        require_close(out[name], "fme/autoregressive_predictions.nc", name)
    require_close(out.t2m, "fme/autoregressive_predictions.nc", "TMP2m")
    # Checkpoints of ACE2's time hold areas in place of coordinates, and no units.
    older = {"horizontal_coordinates": None, "variable_metadata": None, "img_shape": (8, 16)}
    state["dataset_info"] |= older | {"gridded_operations": GRID.get_gridded_operations().get_state()}
    torch.save({"stepper": state}, "model.tar")
    np.testing.assert_array_equal(esmdriver.run(namelist, ["run.directory=older"])["out"].t2m, out.t2m)


def test_an_ocean_agrees_with_fme():
    from fme.ace.inference.inference import main

    write("ocean/forcing.nc", ["TMP2m"], 24, 10)
    write("ocean.nc", OCEAN, 24, 1, "sample")
    torch.save({"stepper": ocean().get_state()}, "model.tar")
    theirs(
        main, initial_condition={"path": "ocean.nc"}, forcing_loader={"dataset": {"data_path": "ocean"}}, **INFERENCE
    )
    out = esmdriver.run(ours(["ocean.nc"], "ocean/*.nc", "sst", "thetao", every="1d", length="8d"))["out"]
    require_close(out.sst, "fme/autoregressive_predictions.nc", "sst")
    require_close(out.thetao.sel(depth=50) - 273.15, "fme/autoregressive_predictions.nc", "thetao_1")


def test_a_checkpoint_from_fmes_own_training():
    """It also holds the optimiser, and averaged weights that differ from the stepper's."""
    from fme.ace.inference.inference import main
    from fme.ace.train.train import main as train

    air_files()
    write("data/data.nc", [*AIR, *AIR_FORCING, "TMP2m", "UGRD10m", "VGRD10m"], 6, 8)
    with xr.open_dataset("data/data.nc") as data:
        data = data.load().assign(ak_0=0.0, ak_1=0.0, bk_0=0.0, bk_1=1.0)
    data.to_netcdf("data/data.nc")
    loader = {"dataset": {"data_path": "data"}, "batch_size": 2, "num_data_workers": 0}
    config = {
        "experiment_dir": "training",
        "stepper": {"step": atmosphere().get_state()["config"]["step"]},
        "stepper_training": {"n_forward_steps": 1},
        "train_loader": loader,
        "validation": {"loader": loader},
        "optimization": {"lr": 0.05},
        "max_epochs": 1,
        "save_checkpoint": True,
        "logging": {"log_to_wandb": False, "log_to_screen": False, "log_to_file": False},
    }
    Path("train.yaml").write_text(yaml.safe_dump(config))
    with Distributed.context():
        train("train.yaml")
    Path("training/training_checkpoints/ckpt.tar").rename("model.tar")
    theirs(main, initial_condition={"path": "air.nc"}, forcing_loader={"dataset": {"data_path": "air"}}, **INFERENCE)
    require_close(
        esmdriver.run(ours(["air.nc"], "air/*.nc", "t2m"))["out"].t2m, "fme/autoregressive_predictions.nc", "TMP2m"
    )


def test_a_coupled_checkpoint_agrees_with_fme():
    from fme.coupled.dataset_info import CoupledDatasetInfo
    from fme.coupled.inference.inference import main
    from fme.coupled.stepper import ComponentConfig, CoupledStepper, CoupledStepperConfig

    air_files()
    write("ocean/forcing.nc", [], 24, 5)
    write("ocean.nc", OCEAN, 24, 1, "sample")
    sea, air = ocean(), atmosphere()
    config = CoupledStepperConfig(ComponentConfig("1D", sea.config), ComponentConfig("6h", air.config))
    info = CoupledDatasetInfo(sea.training_dataset_info, air.training_dataset_info)
    torch.save({"stepper": CoupledStepper(config, sea, air, info).get_state()}, "model.tar")
    starts = {"ocean": {"path": "ocean.nc"}, "atmosphere": {"path": "air.nc"}}
    theirs(
        main,
        n_coupled_steps=3,
        initial_condition=starts,
        forcing_loader={"atmosphere": {"dataset": {"data_path": "air"}}},
    )
    out = esmdriver.run(ours(["ocean.nc", "air.nc"], "air/*.nc", "sst", "t2m", every="1d", length="3d"))["out"]
    require_close(out.sst, "fme/ocean/autoregressive_predictions.nc", "sst")
    xr.open_dataset("fme/atmosphere/autoregressive_predictions.nc", decode_timedelta=False)[["TMP2m"]].coarsen(
        time=4, coord_func="max"
    ).mean().to_netcdf("daily.nc")
    require_close(out.t2m, "daily.nc", "TMP2m")


def test_a_stochastic_atmosphere_over_our_slab():
    air_files()
    noisy = atmosphere("NoiseConditionedSFNO")
    torch.save({"stepper": noisy.get_state()}, "model.tar")
    air, forcing = {"type": "ace", "checkpoint": "model.tar", "initial": {"path": "air.nc"}}, {"path": "air/*.nc"}
    check_component(air, forcing)
    history = {
        "air": stream(
            "surface_temperature", "t2m", "sst", "sic", "sea", component="atmosphere", every="6h", time="instant"
        )
    }
    namelist = case({"type": "slab", "grid": "hpx4"}, air, length="2d", members=3, history=history)
    namelist["components"]["forcing"] = forcing
    out = esmdriver.run(namelist)["air"].isel(time=5).load()
    open_sea = (out.sea > 0) & (out.sic < 0.4) & np.roll(SEA[0], 8, 1)
    np.testing.assert_array_equal(out.surface_temperature.where(open_sea), out.sst.where(open_sea))
    assert open_sea.any() and out.t2m.std("member").min() > 0
    esmdriver.run(namelist, ["run.directory=legs", "run.length=1d"])
    esmdriver.run(namelist, ["run.directory=legs"])
    assert_same("run", "legs")


class Marker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def test_a_checkpoint_cannot_run_code():
    air_files()
    namelist = ours(["air.nc"], "air/*.nc", "t2m")
    for content, message in [
        ({"stepper": atmosphere().get_state(), "x": Marker()}, "could run code"),
        ({"stepper": {}}, "not a stepper"),
    ]:
        torch.save(content, "model.tar")
        with pytest.raises(InputError, match=message):
            esmdriver.check(namelist)
    assert not Path("marker").exists() and "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ
