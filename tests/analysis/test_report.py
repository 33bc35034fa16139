import base64
import io
import re
import shutil
import subprocess
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest

import esmdriver
from esmdriver.analysis.report import maps
from esmdriver.analysis.report.observed import observed_indices
from esmdriver.analysis.report.of_run import mean_year
from esmdriver.grids.shapes import named_grid
from helpers import case, cli, stream

HOSTILE = "$x^$ <script>document.title = 'taken'</script>"
HISTORY = {
    "maps": stream("sst", "sic", "thetao", every="10d"),
    "cut": {"variables": ["warm"], "every": "1mo", "region": "north_atlantic", "grid": "5deg"},
    "section": {"variables": ["thetao"], "every": "10d", "region": "equatorial_pacific", "average": "lat"},
    "zonal": stream("sst", every="10d", average="lon"),
    "indices": {"indices": ["warm", "profile"], "every": "10d"},
}
DIAGNOSTICS = {
    "warm": {"field": "sst", "anomaly": "climatology", "long_name": HOSTILE},
    "profile": {"field": "thetao", "region": "nino34"},
}


def slab(directory, length="2mo", members=3, **more):
    ocean = {"type": "slab", "grid": "hpx8", "step": "5d"}
    return case(
        ocean, "climatology", directory, length, members, **{"history": HISTORY, "diagnostics": DIAGNOSTICS} | more
    )


def titles(path):
    """Those of a page's pictures, each of which must have something in it."""
    page = Path(path).read_text()
    for data in re.findall('base64,([^"]*)', page):
        assert matplotlib.image.imread(io.BytesIO(base64.b64decode(data)))[..., :3].std() > 0.05
    assert not re.search(r'(src|href)="(?!data:|#)', page) and "<script" not in page
    return " | ".join(re.findall("<h3>(.*)</h3>", page))


def test_the_pages_of_a_run_and_a_comparison_in_a_browser():
    esmdriver.run(slab("run"))
    esmdriver.run(slab("twin", edits=[{"fields": "ws10", "scale": 0.5, "region": "tropics"}]))
    drawn = titles(esmdriver.report("run"))
    assert all(words in drawn for words in ("Hovmöller", "Sea ice", "section", "zonal mean", "$x^$ &lt;script"))
    cli("compare", "run", "twin", "--event", "warm > 0")
    assert titles("twin/compare.html").count("|") == 14
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    quiet = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command = [browser, "--headless", "--no-sandbox", "--disable-gpu", "--user-data-dir=browser", *quiet, "--dump-dom"]
    shown = subprocess.check_output([*command, Path("run/report.html").absolute().as_uri()], text=True, timeout=60)
    assert "<title>run: esmdriver report</title>" in shown and shown.count("<img") == drawn.count("|") + 1


def test_the_pages_of_a_campaign_and_its_score():
    history = {
        "history": {"maps": HISTORY["maps"], "indices": {"indices": ["nino34"], "every": "10d"}},
        "diagnostics": {},
    }
    truth = esmdriver.run(slab("truth", "3y", 1, start="1999-01-01", **history)).location("maps")
    starts = {"from": "2001-01-10", "to": "2001-04-01", "every": "10d"}
    esmdriver.run(slab("run", "20d", start=starts, compute={"processes": 1}, **history))
    assert "Nino 3.4" in titles(esmdriver.report("run"))
    assert "tropics" in cli("score", "run", "--truth", truth, "--region", "global", "--region", "tropics").stdout
    cli("report", "run/score.nc")
    assert all(words in titles("run/score.html") for words in ("Skill by lead: tropics", "Rank histograms", "Indices"))
    assert "neither" in cli("report", "run/provenance.json", code=2).stderr
    assert (
        "not an earlier score" in cli("score", "run", "--truth", truth, "--output", "run/namelist.yaml", code=2).stderr
    )


@pytest.mark.parametrize("where", [0, 1, -1, (20, 70, 300, 400)])
@pytest.mark.parametrize("name", ["hpx32", "2deg"])
def test_each_pixel_shows_its_own_cell_and_coast(where, name):
    from esmcomponents.geography import land_fraction

    grid, canvas = named_grid(name), maps._canvas(where)
    cells, inside = maps._cells(grid, where), canvas.inside
    assert abs(grid.lat[cells] - canvas.lat)[inside].max() < 1.7
    assert ((land_fraction(grid).numpy()[cells] > 0.5) == canvas.land)[inside].mean() > 0.9
    assert np.concatenate(canvas.lines).size > 1000


def test_observed_indices_are_drawn_over_the_plumes():
    history = {"indices": {"indices": ["nino34", "ice_extent_north", "global_sst"], "every": "1mo"}}
    run = esmdriver.run(slab("run", "4mo", start="1990-01-01", history=history))
    rows = ["1989;12;26,0;13", "1990;1;26,5;14", "1990;2;;15", "1990;3;27,5;16", "1990;5;28,0;13"]
    Path("seen.csv").write_text("\n".join(["year;month;Niño 3.4;ice_extent_north", *rows]))
    observed = observed_indices(run, "seen.csv")
    assert set(observed) == {("indices", "nino34"), ("indices", "ice_extent_north")}
    np.testing.assert_allclose(observed["indices", "nino34"].values, [299.65, np.nan, 300.65])
    np.testing.assert_allclose(observed["indices", "ice_extent_north"].values, [14e12, 15e12, 16e12])
    assert esmdriver.report("run", truth="builtin:nino34").read_text().count("Observed: in builtin:nino34") == 1

    Path("early.csv").write_text("year,month,nino34\n1980,1,26\n1980,2,27\n")
    Path("other.csv").write_text("year,month,pdo\n1990,1,1\n")
    for truth, words in {"early.csv": "within the dates", "other.csv": "no column for", "a.nc": "a CSV file"}.items():
        with pytest.raises(esmdriver.InputError, match=words):
            esmdriver.report("run", truth=truth)


def test_a_warm_part_of_a_year_makes_no_jump_in_the_mean_year():
    months = np.arange(26) % 12
    values = months + np.r_[np.zeros(24), 3, 3]
    np.testing.assert_allclose(mean_year(values, months), months)
