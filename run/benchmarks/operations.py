"""Halos, ensemble statistics and regridding."""

import os
import shutil
import subprocess
import tempfile
from functools import partial
from unittest import mock

import numpy as np
import torch
import xarray as xr
from scipy.spatial.transform import Rotation

from benchmarks.common import Options, have, row, show, timed
from benchmarks.peer import to_faces
from esmdriver.grids.overlap import _healpix_with_latlon, overlap
from esmdriver.grids.regrid import Regridder
from esmdriver.grids.shapes import named_grid, unit_vectors
from esmdriver.sources import files, irregular
from esmdriver.sources.header import read_header
from esmkernels import halo, healpix, statistics


@torch.no_grad()
def halos(options: Options) -> None:
    """a padded copy with a halo of width 1, against a plain copy of the input"""
    for nside, channels, batch in options.sizes(
        [(64, 136, 10 if options.gpu and not options.tiny else 1)], [(16, 32, 50), (32, 50, 7), (128, 64, 1)]
    ):
        x = torch.randn(batch, 12 * nside**2, channels, device=options.device)
        ours = timed(partial(halo.pad, x, 1), ours=True)
        others = {"copy": timed(partial(torch.empty_like(x).copy_, x)).seconds}
        if have("fme"):
            from fme.ace.models.healpix.healpix_paddings import HEALPixPaddingIsolatitude

            peer = timed(partial(HEALPixPaddingIsolatitude(1, nside).to(x.device), to_faces(x).flatten(0, 1)))
            torch.testing.assert_close(ours.result.flatten(0, 1).permute(0, 3, 1, 2), peer.result)
            others["fme"] = peer.seconds
        if options.gpu and not options.tiny:
            table = torch.tensor(healpix.halo_table(nside, 1, "isolatitude"), device=x.device)
            others["compiled gather"] = timed(
                partial(torch.compile(lambda x, t: (x[:, t[..., 0]] + x[:, t[..., 1]]) / 2), x, table)
            ).seconds
        row(f"nside {nside}, {channels} channels, batch {batch}", ours.seconds, others)


def _with_torch(x: torch.Tensor, truth: torch.Tensor) -> list[torch.Tensor]:
    count, ordered = len(x), x.sort(0).values
    places = [q * (count - 1) for q in (0.1, 0.9)]
    quantiles = [torch.lerp(ordered[int(p)], ordered[min(int(p) + 1, count - 1)], p % 1) for p in places]
    ranks = torch.arange(1 - count, count, 2, device=x.device, dtype=x.dtype)
    return [*torch.std_mean(x, 0)[::-1], *quantiles, (x - truth).abs().mean(0) - ranks @ ordered / count**2]


def ensemble_statistics(options: Options) -> None:
    """mean, std, two quantiles and CRPS, against numpy with the faster CRPS library (on a GPU, against torch.sort)"""
    for members, cells in options.sizes([(50, 23 * 49152)], [(2, 23 * 49152), (7, 196608), (50, 3072), (200, 196608)]):
        x, truth = torch.randn(members, cells, device=options.device), torch.randn(cells, device=options.device)
        ours = timed(partial(statistics.statistics, x, ["mean", "std", "q10", "q90", "crps"], truth), ours=True)
        peer = timed(partial(_with_torch, x, truth))
        others, expected = {"torch.sort": peer.seconds}, peer.result
        if not options.gpu and have("properscoring", "scoringrules"):
            import properscoring
            import scoringrules

            x, truth = x.numpy(), truth.numpy()
            plain = timed(lambda x=x: [x.mean(0), x.std(0, ddof=1), *np.quantile(x, [0.1, 0.9], 0)])
            scores = {
                "properscoring": timed(partial(properscoring.crps_ensemble, truth, x, axis=0)),
                "scoringrules": timed(
                    partial(scoringrules.crps_ensemble, truth, x, 0, estimator="qd", backend="numba")
                ),
            }
            name = min(scores, key=lambda name: scores[name].seconds)
            others[f"numpy + {name}"], expected = (
                plain.seconds + scores[name].seconds,
                [*plain.result, scores[name].result],
            )
        for got, value in zip(ours.result.values(), expected, strict=True):
            torch.testing.assert_close(got, torch.as_tensor(value).float(), rtol=1e-4, atol=1e-5)
        row(f"{members} members x {cells} values", ours.seconds, others)


def regridding(options: Options) -> None:
    """applying the matrix against SciPy, and making it against cdo"""
    for source, target, fields in options.sizes(
        [("0.25deg", "hpx64", 6)], [("1deg", "hpx16", 1), ("hpx128", "1deg", 50)]
    ):
        grids = named_grid(source), named_grid(target)
        regridder, x = Regridder(grids[0], np.ones(grids[0].cells, bool), grids[1]), torch.randn(fields, grids[0].cells)
        ours = timed(partial(regridder, x.to(options.device)), ours=True)
        matrix = (overlap(*grids[::-1]) / grids[1].area[:, None]).tocsr().astype(np.float32)
        peer = timed(lambda matrix=matrix, x=x: np.stack([matrix @ field for field in x.numpy()]))
        np.testing.assert_allclose(ours.result.cpu(), peer.result, atol=1e-5)
        weights = timed(partial(_healpix_with_latlon, *(grids if source.startswith("hpx") else grids[::-1])), budget=0)
        row(
            f"{source} to {target}, {fields} fields",
            ours.seconds,
            {"scipy": peer.seconds},
            f"weights made in {show(weights.seconds)}",
        )
    if shutil.which("cdo"):
        fine, coarse = named_grid("0.25deg"), named_grid("1deg")
        ours = timed(lambda: (overlap.cache_clear(), Regridder(fine, np.ones(fine.cells, bool), coarse)), budget=0)
        row("weights from 0.25deg to 1deg", ours.seconds, {"cdo": _cdo_weights("-const,1,global_0.25")})
        for rows, columns in options.sizes([(292, 360)], [(1021, 1440)]):
            _curvilinear_weights(rows, columns)


def _cdo_weights(source: str) -> float:
    """The seconds that cdo takes to make conservative weights to 1 degree, on all cores."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["cdo", "-s", "-P", str(torch.get_num_threads()), "gencon,global_1", source, f"{folder}/w.nc"]
        return timed(partial(subprocess.run, command, check=True), budget=0).seconds


def _curvilinear_weights(rows: int, columns: int) -> None:
    """From the file to the weights, with an empty cache. cdo 2.1 has no HEALPix, so the comparison is on 1 degree."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/ocean.nc"
        _displaced_pole(rows, columns).to_netcdf(path)

        def weights(target: str) -> None:
            overlap.cache_clear()
            irregular._grids.clear()
            with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, ESMDRIVER_CACHE=cache):
                header = read_header(files.find([path])[0])
                grid, _ = irregular.irregular_grid(header, header.variables["tos"], path)
                overlap(named_grid(target), grid)

        to_healpix = timed(partial(weights, "hpx64"), budget=0)
        row(
            f"weights from {rows} x {columns} curvilinear to 1deg",
            timed(partial(weights, "1deg"), budget=0).seconds,
            {"cdo": _cdo_weights(path)},
            f"to hpx64 in {show(to_healpix.seconds)}",
        )


def _displaced_pole(rows: int, columns: int) -> xr.Dataset:
    """A global grid with corners, whose pole is in Greenland."""
    lat, lon = np.meshgrid(np.linspace(-90, 90, 2 * rows + 1), np.linspace(0, 360, 2 * columns + 1), indexing="ij")
    turn = Rotation.from_euler("yz", [15, -40], degrees=True).as_matrix()
    x, y, z = np.moveaxis(unit_vectors(lat, lon) @ turn.T, -1, 0)
    data = xr.Dataset({"tos": (("j", "i"), np.ones((rows, columns), "f4"))})
    for name, units, radians in [("lat", "north", np.arctan2(z, np.hypot(x, y))), ("lon", "east", np.arctan2(y, x))]:
        centres, nodes = np.degrees(radians[1::2, 1::2]), np.degrees(radians[::2, ::2])
        corners = np.stack([nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, 1:], nodes[1:, :-1]], -1)
        data.coords[name] = ("j", "i"), centres, {"units": f"degrees_{units}", "bounds": f"{name}_bnds"}
        data[f"{name}_bnds"] = ("j", "i", "corner"), corners
    return data
