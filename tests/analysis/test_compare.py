from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import esmdriver
import toys
from esmdriver import InputError
from esmdriver.analysis import tables
from esmdriver.analysis.compare import paired
from helpers import case, cli, daily_wind, stream

BOX = {"lat": [0, 60], "lon": [0, 90]}


def twins(ocean, members=20, seed=0, history=None, **more):
    edits = [{"fields": "t2m", "add": 1, "region": BOX, "from": "2001-01-11"}]
    history = history or {"out": stream("sst", every="10d", indices=["global_sst"])}
    return [
        esmdriver.run(
            case(ocean, "climatology", f"{name}{seed}", "30d", members, history=history, edits=own, **more),
            [f"ensemble.seed={seed}"],
        )
        for name, own in (("control", []), ("twin", edits))
    ]


def test_a_comparison_equals_scipys_paired_test():
    control, twin = twins({"type": "slab", "grid": "hpx4", "step": "5d"})
    done = cli("compare", "twin0", "control0", "--event", "global_sst > 0", "--region", "north", code=2)
    assert "threshold in K" in done.stderr
    a, b = (run["out"].isel(time=[1, 2]).astype(float).mean("time").load() for run in (control, twin))
    threshold = float(a.global_sst.median())
    done = cli("compare", "control0", "twin0", "--event", f"global_sst > {threshold}", "--region", "north")
    assert "given this atmosphere and this model" in done.stdout and Path("twin0/compare.html").exists()
    assert not list(Path("control0").glob("compare*"))
    tree = xr.open_datatree("twin0/compare.nc")
    assert tree["out"].period == "2001-01-11 to 2001-01-31"
    changed = ((b.sst != a.sst) & a.sst.notnull()).any("member").values
    test, got = stats.ttest_rel(b.sst[:, changed], a.sst[:, changed]), tree["out"].sst_map
    np.testing.assert_allclose(got.sel(statistic=["low", "high"])[:, changed], test.confidence_interval(), rtol=1e-5)
    np.testing.assert_allclose(got.sel(statistic="p")[changed], test.pvalue, rtol=1e-4, atol=1e-30)
    assert not got.sel(statistic=["difference", "significant"])[:, ~changed].fillna(0).any()
    series = [
        run["out"].sst.astype(float).weighted(run["out"].wet_area * np.clip(0.5 + run["out"].lat, 0, 1)).mean("cell")
        for run in (control, twin)
    ]
    np.testing.assert_allclose(
        tree["out"].sst_series.sel(statistic="difference")[0], (series[1] - series[0]).mean("member"), rtol=1e-4
    )
    assert tree.probability.values.tolist() == [0.5, float((b.global_sst > threshold).mean())]
    assert (
        tree.probability_ratio_low <= tree.probability_ratio == 2 * tree.probability[1] <= tree.probability_ratio_high
    )
    assert tree["out"].global_sst_mean.sel(statistic="pairing") > 100


def test_the_intervals_cover_a_known_effect():
    """The bucket's level is the wind's integral plus noise, so the effect of one more m/s is known in each cell."""
    source, history = daily_wind([4] * 8), {"out": stream("level", every="8d", time="instant")}
    ocean = {"type": "bucket", "grid": "hpx16", "noise": 1}
    esmdriver.run(case(ocean, source, "control", members=6, history=history))
    # Another seed, or the differences would have no noise at all.
    esmdriver.run(
        case(ocean, source, "twin", members=6, history=history, edits=[{"fields": "ws10", "add": 1}]),
        ["ensemble.seed=1"],
    )
    tree = esmdriver.compare("control", "twin", level=0.9)
    low, high = tree["out"].level_map.sel(statistic=["low", "high"]).values
    assert ((low <= 8) & (high >= 8)).mean() == pytest.approx(
        0.9, abs=0.02
    ) and "do not share their noise" in tree.notes


def test_false_discoveries_are_held_to_their_rate():
    random = np.random.default_rng(0)
    effect = np.where(np.arange(200) < 40, 1.2, 0)
    first = random.normal(0, 5, (10, 400, 200))
    found = dict(zip(paired.STATISTICS, paired.differences(first, first + random.normal(effect, 1, first.shape), 0.95)))
    significant = found["significant"]
    np.testing.assert_array_equal(significant, stats.false_discovery_control(found["p"], axis=1) <= 0.05)
    assert 0.02 < (significant[:, 40:].sum(1) / significant.sum(1)).mean() < 0.05 and significant[:, :40].mean() > 0.5


@pytest.mark.parametrize(
    ("members", "shift", "sharing"), [(50, 0.5, 0.9), (50, 1.5, 0.99), (20, 0, 0), (200, 0.3, 0.5)]
)
def test_the_probability_ratios_interval_covers(members, shift, sharing):
    random, true = np.random.default_rng(1), stats.norm.sf(1 - shift) / stats.norm.sf(1)
    first = random.normal(size=(1000, 5, members))
    second = shift + sharing * first + (1 - sharing**2) ** 0.5 * random.normal(size=first.shape)
    of_members = [paired.ratio_of_members(a[0] > 1, b[0] > 1, 0.95) for a, b in zip(first, second)]
    of_seeds = [paired.ratio_of_seeds((a > 1).mean(1), (b > 1).mean(1), 0.95) for a, b in zip(first, second)]
    for intervals in (of_members, of_seeds):
        assert 0.93 <= np.mean([low <= true <= high for _, low, high in intervals]) <= 0.995


def test_coupled_members_are_not_samples_and_seeds_are(monkeypatch):
    declare = toys.Flock.declare
    monkeypatch.setattr(toys.Flock, "declare", lambda self: declare(self) | {"coupled": False})  # It is noticed anyway.
    history = {"out": stream("place", every="4d")}
    for seed in range(3):
        for noise in (1, 2):
            esmdriver.run(
                case({"type": "flock", "noise": noise}, None, f"{noise}-{seed}", members=4, history=history),
                [f"ensemble.seed={seed}"],
            )
    alone = esmdriver.compare("1-0", "2-0")
    assert alone["out"].place_map.sel(statistic="low").isnull().all() and "other seeds" in alone.notes
    names = [f"{noise}-{seed}" for seed in range(3) for noise in (1, 2)]
    means = [esmdriver.open_run(name)["out"].place.mean(["time", "member"]).values for name in names]
    got = esmdriver.compare(*names, event="place > 1.5")["out"].place_map.sel(statistic=["low", "high"])
    np.testing.assert_allclose(got, stats.ttest_rel(means[1::2], means[::2]).confidence_interval(), atol=1e-5)
    for runs, message in [
        (["1-0", "2-0"] * 2, "same seed"),
        (["1-0", "2-0", "2-1", "1-1"], "no replicate"),
        (["1-0"], "two runs"),
    ]:
        with pytest.raises(InputError, match=message):
            esmdriver.compare(*runs)


def test_streams_without_members_give_no_interval():
    twins({"type": "slab", "grid": "hpx2", "step": "5d"}, 3, history={"out": {"variables": ["sst"], "every": "10d"}})
    tree = esmdriver.compare("control0", "twin0")
    got = tree["out"].sst_mean
    assert got.sel(statistic="difference") > 0 and got.sel(statistic="low").isnull() and "members: true" in tree.notes
    with pytest.raises(InputError, match="for each member"):
        esmdriver.compare("control0", "twin0", event="sst > 290")
    with pytest.raises(InputError, match="share no complete record"):
        esmdriver.compare("control0", "twin0", begin="2002-01-01")


def test_identical_members_are_one_sample():
    ocean = {"type": "slab", "grid": "hpx2", "step": "5d", "weather": 0}
    control, twin = twins(ocean, 2)
    threshold = float(control["out"].global_sst[1:].mean()) - 1
    tree = esmdriver.compare("control0", "twin0", event=f"global_sst > {threshold}")
    for array in tree["out"].data_vars.values():
        assert array.sel(statistic=["low", "high", "p", "significant"]).isnull().all() and array.samples == 1
    change = (twin["out"].global_sst - control["out"].global_sst)[1:].mean()
    assert float(tree["out"].global_sst_mean.sel(statistic="difference")) == pytest.approx(float(change), abs=1e-4)
    assert tree.probability_ratio == 1 and tree.probability_ratio_low.isnull() and "identical" in tree.notes
    twins(ocean, 2, seed=1)
    assert esmdriver.compare("control0", "twin0", "control1", "twin1")["out"].samples == 1


def test_lagged_members_that_repeat_count_once():
    ocean = {"type": "slab", "grid": "hpx2", "step": "5d", "weather": 0}
    ensemble = {"members": 7, "perturb": [{"type": "lagged", "every": "5d", "count": 3}]}
    control, twin = (run["out"].global_sst[-1, :3].astype(float) for run in twins(ocean, ensemble=ensemble))
    got = esmdriver.compare("control0", "twin0")["out"].global_sst_series
    np.testing.assert_allclose(
        got.sel(statistic=["low", "high"])[:, -1], stats.ttest_rel(twin, control).confidence_interval()
    )


def test_a_difference_with_no_spread_on_either_side_has_no_interval():
    first = np.array([[0, 0, 1.0], [0, 0, 2], [0, 0, 4]])
    second = np.array([[0, 0.1, 2.0], [0, 0.1, 2], [0, 0.1, 6]])
    p = paired.differences(first, second, 0.95)[paired.STATISTICS.index("p")]
    np.testing.assert_allclose(p, [1, np.nan, stats.ttest_rel(first[:, 2], second[:, 2]).pvalue])


def test_a_field_that_is_zero_in_every_member_does_not_make_them_copies():
    twins({"type": "slab", "grid": "hpx2", "step": "5d"}, 3, history={"out": stream("sst", "sic", every="10d")})
    tree = esmdriver.compare("control0", "twin0", regions=["nino34"])
    assert tree["out"].samples == tree["out"].sic_mean.samples == 3 and "identical" not in tree.notes
    with pytest.raises(InputError, match="between 0 and 1"):
        esmdriver.compare("control0", "twin0", event="sic > 15")


@pytest.mark.parametrize(("low", "high", "digits"), [(-1, 2, 3), (1.4601, 1.4622, 4), (1, 1 + 1e-9, 7), (1, 1, 3)])
def test_a_narrow_interval_is_printed_with_more_digits(low, high, digits):
    assert tables.digits_to_tell_apart(low, high) == digits
