"""What a release says of itself agrees with the code."""

import re

import pytest
from tiny import ROOT, call

import image_transformer as it
from image_transformer.constants import VERSION
from scripts import reference

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "experiments/README.md"]


def test_one_version_is_given_everywhere(capsys):
    with pytest.raises(SystemExit):
        call("--version")
    assert capsys.readouterr().out == f"image-transformer {VERSION}\n"
    assert f"\nversion: {VERSION}\n" in (ROOT / "CITATION.cff").read_text()
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1] in (VERSION, "Unreleased")


def test_the_reference_is_current_and_has_every_public_name():
    assert reference.PAGE.read_text() == reference.page(), "Run python -m scripts.reference"
    assert sorted(" ".join(reference.GROUPS.values()).split()) == sorted(it.__all__)


def anchors_of(page):
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", page, re.M)}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_every_link_leads_somewhere(path):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / name if name else path
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target.read_text()), f"{name}#{anchor}"


def test_a_bucket_names_its_extra(monkeypatch):
    monkeypatch.setattr("image_transformer.files.find_spec", lambda name: None)
    with pytest.raises(SystemExit, match=r"\.\[buckets\]"):
        call("evaluate", "gs://bucket/run")
