"""The manual: its examples run, its links and generated pages are current, and it builds as a site."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

import esmdriver
from esmdriver.commands import init as catalogue
from esmdriver.namelist import schema, training
from helpers import ROOT, cli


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
    exec(blocks("docs/commands.md", "python")[0], {})
    assert re.fullmatch(r"\[291\.\d+ +291\.\d+ *\] finished\n", capsys.readouterr().out)


def test_the_prepare_examples():
    climatology, training_set, test = blocks("docs/prepare.md", "yaml")
    assert schema.load(saved(test)).run.starts[-1] == "2020-11-26"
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


def commands(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        yield cli(*shlex.split(line)[1:]).stdout


@pytest.mark.slow
def test_the_tutorial(capsys):
    text, printed = (ROOT / "docs/tutorial.md").read_text(), "".join(commands("docs/tutorial.md"))
    assert Path("westerlies-twin.yaml").read_text().endswith(blocks("docs/tutorial.md", "yaml")[0])
    assert "restart of 1991-09-01" in Path("runs/westerlies-twin/run.log").read_text()
    told, found = (
        float(re.search(r"nino34_anomaly.*? \+(0\.\d+)", words, re.DOTALL)[1])
        for words in (text.partition("it finds")[2], printed.partition("gain from pairing")[2])
    )
    assert found == pytest.approx(told, abs=0.01)
    (code,) = blocks("docs/tutorial.md", "python")
    exec(code, {})
    from_derivatives = capsys.readouterr().out
    assert f"# {from_derivatives}" in code and float(from_derivatives) == pytest.approx(found, rel=0.1)


def test_the_how_to_pages():
    assert len(list(commands("docs/coupling.md"))) == 2
    assert (
        esmdriver.run(saved(blocks("docs/output.md", "yaml")[0]), ["run.length=5d"])["pacific"].heatwave_mean.max() <= 1
    )
    for edit in re.findall(r"\| `(\{fields.*)` \|", (ROOT / "docs/experiments.md").read_text()):
        assert schema.load(catalogue.example_path("slab"), [f"edits=[{edit}]"]).edits


def test_the_recipes(capsys):
    names = ("control", "warm", "weekly", "forecast", "threshold", "heatwaves")
    for name, text in zip(names, blocks("docs/recipes.md", "yaml"), strict=True):
        Path(f"{name}.yaml").write_text(text)
    for name in ("control", "warm", "forecast", "heatwaves"):
        schema.load(f"{name}.yaml")
    assert training.load("threshold.yaml").prepare.quantile == 0.9
    esmdriver.run("weekly.yaml", ["compute.processes=1"])
    (code,) = blocks("docs/recipes.md", "python")
    exec(code, {})
    assert f"# {capsys.readouterr().out}" in code
    assert "score runs/weekly --truth climatology" in blocks("docs/recipes.md", "sh")[-1]
    assert esmdriver.score("runs/weekly", "climatology", measures=["rmse"]).rmse.sel(forecast="model").notnull().any()


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in ROOT.glob("esmdriver/**/*.py"))
    source = re.sub(r'"\n +f?"', "", source)  # Joins strings that are split over lines.
    errors = (ROOT / "docs/troubleshooting.md").read_text().partition("## Surprising results")[0]
    quotes = re.findall(r"^\| `(.*?)` \|", errors, re.MULTILINE)
    assert quotes
    assert [quote for quote in quotes if quote not in source] == []


def test_the_site_builds_with_search_and_loads_nothing_from_other_hosts():
    site = Path("site").absolute()
    build = ["mkdocs", "build", "--strict", "--config-file", ROOT / "mkdocs.yml", "--site-dir", site]
    subprocess.run([sys.executable, "-m", *build], check=True)
    assert "Glossary" in (site / "search/search_index.json").read_text()
    remote = re.compile(r"""(<(link|script|img|iframe)\b[^>]*(href|src)=|url\(|@import )["']?(https?:)?//""")
    for path in [*site.rglob("*.html"), *site.rglob("*.css")]:
        assert not remote.search(path.read_text()), path


def test_the_reference_is_the_schemas_and_editors_accept_every_example():
    subprocess.run(
        [sys.executable, ROOT / "run/build_reference.py", "."], check=True, env=os.environ | {"PYTHONPATH": ""}
    )
    for page in ("reference.md", "api.md"):
        assert Path(page).read_text() == (ROOT / "docs" / page).read_text(), "run run/build_reference.py"
    functions_and_classes = [name for name in esmdriver.__all__ if not name.startswith("_")]
    for name in functions_and_classes:
        assert f"### `esmdriver.{name}`" in Path("api.md").read_text()
    shipped, printed = json.loads((ROOT / "docs/namelist.schema.json").read_text()), json.loads(cli("schema").stdout)
    assert set(shipped["$defs"]) == set(json.loads(Path("namelist.schema.json").read_text())["$defs"])

    def errors(text, against):
        namelist = json.loads(json.dumps(yaml.safe_load(text), default=str))
        return [error.json_path for error in jsonschema.Draft202012Validator(against).iter_errors(namelist)]

    for against in (shipped, printed):
        for name in catalogue.examples():
            assert not errors(catalogue.example_path(name).read_text(), against), name
        for wrong in (
            "runs: {}",
            "components: {ocean: {type: slab, gird: hpx8}}",
            "history: {x: {time: average}}",
            "components: {x: slap}",
        ):
            assert errors(wrong, against), wrong
    assert not errors("components: {ocean: {type: bucket, noise: 1}}", printed)
