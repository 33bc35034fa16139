"""The examples in the manual that need no download."""

import re
from pathlib import Path

import esmdriver
from esmdriver import catalogue
from esmdriver.namelist import schema
from esmdriver.training import schema as training
from helpers import ROOT


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def saved(text):
    Path("case.yaml").write_text(text)
    return "case.yaml"


def test_the_namelists_run():
    for page in ("README.md", "docs/namelist.md"):
        assert esmdriver.run(saved(blocks(page, "yaml")[0]), ["run.length=16d", "ensemble.members=2"]).finished
    assert schema.load(saved(blocks("docs/era5.md", "yaml")[0])).ensemble.members == 50


def test_the_python_example(capsys):
    catalogue.copy_example("slab", Path())
    exec(blocks("docs/output.md", "python")[0], {})
    assert re.fullmatch(r"\[291\.\d+ +291\.\d+ *\] finished\n", capsys.readouterr().out)


def test_the_prepare_examples():
    climatology, training_set = blocks("docs/prepare.md", "yaml")
    assert esmdriver.prepare(saved(climatology), ["compute.processes=1"]).name == "winds-clim.zarr"
    assert training.load(saved(training_set)).train.stages[1].calls == 4
    assert training.load(catalogue.example_path("train")).model.grid == "hpx16"


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                anchor
            )
