import numpy as np
import pytest
import xarray as xr

import esmdriver
from esmdriver import InputError
from esmdriver.analysis.scoring import score
from helpers import case, cli, stream


def test_scores_equal_a_direct_computation():
    slab, history = {"type": "slab", "grid": "hpx2", "step": "5d"}, {"out": stream("sst", every="1mo")}
    truth = esmdriver.run(case(slab, "climatology", "truth", "4y", history=history), ["ensemble.seed=5"])
    run = esmdriver.run(case(slab, "climatology", start="2004-03-01", length="3mo", members=4, history=history))
    assert "persistence" in cli("score", "run", "--truth", truth.location("out")).stdout
    scores = xr.open_dataset("run/score.nc").sel(field="sst")
    observed, x = truth["out"].sst.values[:, 0].astype(float), run["out"].sst.values.astype(float)
    y = observed[38:41]
    past = np.stack([observed[first : first + 3] for first in (2, 14, 26)], 1)
    for name, members in {"model": x, "persistence": np.tile(observed[37], (3, 1, 1)), "climatology": past}.items():
        count = members.shape[1]
        pairs = abs(members[:, None] - members[:, :, None]).sum((1, 2)) / (2 * count * max(count - 1, 1))
        np.testing.assert_allclose(
            scores.rmse.sel(forecast=name), np.nanmean((members.mean(1) - y) ** 2, 1) ** 0.5, rtol=1e-3
        )
        np.testing.assert_allclose(
            scores.crps.sel(forecast=name), np.nanmean(abs(members - y[:, None]).mean(1) - pairs, 1), rtol=1e-3
        )
    np.testing.assert_allclose(
        scores.spread.sel(forecast="model"), np.nanmean(x.var(1, ddof=1) * 5 / 4, 1) ** 0.5, rtol=1e-4
    )
    assert scores.lead_days.values.tolist() == [31, 61, 92]
    with pytest.raises(InputError, match="several members"):
        score(["truth"], run.location("out"))
    with pytest.raises(InputError, match="must cover the run"):
        score(["truth"], f"{{path: {run.location('out')}, member: 1}}")
