import re
from pathlib import Path

import pytest

from esmdriver import InputError
from esmdriver.namelist.schema import load

BASE = """\
run:
  directory: out
  start: 2001-01-01
  length: 8d
components:
  atmosphere: climatology
  ocean:
    type: slab
    grid: hpx4
history:
  daily: {variables: [sst], every: 1d}
"""


def read(text=BASE, *overrides, name="case.yaml", encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return load(name, overrides)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("length", "lenght", "line 4: unknown key 'lenght'. Did you mean 'length'?"),
        ("    grid", "    gird", "line 9: unknown key 'gird'. Did you mean 'grid'?"),
        (
            "type: slab",
            "type: slap",
            "line 7: components.ocean: there is no component of type 'slap'. Did you mean 'slab'?",
        ),
        ("  length: 8d", "  length: 8d\n  length: 9d", "line 5: the key 'length' is given twice"),
        ("2001-01-01", "2001-02-30", "line 3: run.start: 2001-02-30 does not exist in the standard calendar"),
        ("2001-01-01", "01/02/2001", "line 3: run.start: '01/02/2001' is not a date"),
        ("8d", "8", "line 4: run.length: '8' is not a duration"),
        ("8d", "8m", "'8m' is not a duration"),
        ("8d", "0d", "above zero"),
        ("8d", "8d\n  stop: 2002-01-01", "either 'stop' or 'length'"),
        ("length: 8d", "stop: 2000-01-01", "must come after"),
        ("8d", "8d\n  calendar: martian", "line 5: run.calendar: 'martian' is not a CF calendar"),
        ("hpx4", "hpx5", "line 9: components.ocean.grid: a HEALPix nside must be a power of two"),
        ("hpx4", "hpx65536", "a grid has from 1 to"),
        ("every: 1d", "every: 1d, statistics: [median]", "'median' is not a statistic"),
        ("every: 1d", "every: 1d, members: perhaps", "line 11: history.daily.members: input should be a valid boolean"),
        (", every: 1d", "", "line 11: history.daily.every: this key is required"),
        ("[sst]", "[sst, sst]", "'sst' is listed twice"),
        ("daily:", "../daily:", "may hold only letters"),
        ("history:", "ensemble: {members: 1000000}\nhistory:", "less than or equal to 10000"),
        ("history:", "ensemble: 50\nhistory:", "line 10: ensemble: this must be a mapping"),
        ("[sst]", "[sst", "line 11: this is not valid YAML"),
        ("run:", "extends: case.yaml\nrun:", "extends itself"),
        ("run:", "extends: absent.yaml\nrun:", "Cannot read the namelist"),
        ("[sst]", "[" * 5000 + "]" * 5000, "nested"),
        ("[sst]", "&a [*a]", "nested"),
        ("run:", "#" * 2**20 + "\nrun:", "the limit for a namelist"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_name_the_place_and_the_cause(old, new, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(BASE.replace(old, new))


def test_anchors_cannot_blow_up():
    levels = "".join(f"k{k + 1}: &k{k + 1} [{', '.join([f'*k{k}'] * 10)}]\n" for k in range(12))
    with pytest.raises(InputError, match="100,000 values"):
        read(f"k0: &k0 [a]\n{levels}")


def test_scalars_mean_what_the_user_meant():
    assert {
        read(BASE, f"components.ocean.weather={text}").components["ocean"].weather
        for text in ("1e-3", "1.0e-3", "0.001")
    } == {0.001}
    assert list(read(BASE.replace("daily:", "no:")).history) == ["no"]
    assert read(BASE.replace("2001-01-01", "'2001-01-01'")) == read()
    assert read(BASE.replace("2001-01-01", "2001-02-30\n  calendar: 360_day")).run.stop == "2001-03-08"
    assert read(BASE, "run.start=0001-01-01", "ensemble.members=010").ensemble.members == 10


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_files_as_editors_save_them(encoding, newline):
    assert read(f"# Niño\n{BASE}".replace("\n", newline), encoding=encoding) == read()


def test_text_pasted_from_a_page():
    assert read(BASE.replace("  ", "\xa0\xa0").replace(": ", ":\xa0").replace("2001-01-01", "2001/1/1")) == read()
    with pytest.raises(InputError, match="line 2: this is not UTF-8"):
        read(f"\n# Niño\n{BASE}", encoding="cp1252")
    with pytest.raises(InputError, match="is not a date"):
        read(BASE.replace("2001-01-01", "01-02-03"))


def test_extends_merges_mappings_replaces_lists_and_keeps_paths_with_their_file(tmp_path):
    read(BASE.replace("climatology", "{path: era5/*.nc}"), name="base/control.yaml")
    twin = read(
        "extends: base/control.yaml\nrun: {directory: twin, stop: 2001-03-01}\nhistory: {daily: {variables: [sic]}}"
    )
    assert (twin.run.directory, twin.run.stop) == (str(tmp_path / "twin"), "2001-03-01")
    assert twin.components["atmosphere"].path == [str(tmp_path / "base/era5/*.nc")]
    assert (twin.history["daily"].variables, str(twin.history["daily"].every)) == (["sic"], "1d")


def test_overrides():
    swapped = read(
        BASE,
        "components.ocean.type=dlesym",
        "components.ocean.weights=random",
        "history.daily=null",
        "run.stop=2001-02-01",
    )
    assert (swapped.components["ocean"].grid, swapped.history, swapped.run.stop) == (None, {}, "2001-02-01")
    assert read(BASE + "edits: [{fields: t2m, add: 1}]", "edits.0.add=2").edits[0].add == 2
    with pytest.raises(InputError, match=r"--set ensemble\.member: unknown key 'member'"):
        read(BASE, "ensemble.member=3")


def test_the_resolved_namelist_reads_back_the_same():
    first = read(
        BASE + "edits: [{fields: t2m, replace: climatology, from: 2001-01-03, ramp: 1d, region: {lat: [0, 9]}}]"
    )
    assert load(first.resolved()).resolved() == first.resolved()
