import dataclasses
import inspect
import re

import pytest

from outlast import trainer
from rig.manual import blocks, page, sections
from rig.servers import ROOT

PAGES = sorted((ROOT / "docs").rglob("*.md"))
API = sections(page("api.md"), 3)
# Outlast makes these, or calls them, so users never write their constructors.
RESULTS = (trainer.Step, trainer.Loaded, trainer.Logger)


def anchors(file):
    headings = re.findall("^#+ (.*)", file.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def call_of(name, function):
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"
    ]
    return f"`{name}{inspect.Signature(bare)}`"


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for file in (ROOT / "README.md", *PAGES):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", file.read_text()):
            target = file.parent / path if path else file
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{file.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [each.name for each in PAGES if f"({each.relative_to(ROOT)})" not in readme] == []


def test_the_api_page_has_the_public_names_and_no_others():
    assert set(API) == {*trainer.__all__, "OutlastError"}


@pytest.mark.parametrize("name", trainer.__all__)
def test_the_api_page_agrees_with_the_code(name):
    thing, text = getattr(trainer, name), API[name]
    assert blocks(text, "python") or name == "init"
    prose = re.sub("```.*?```", "", text, flags=re.S)
    if thing not in RESULTS:
        assert call_of(name, thing) in prose
        prose = prose.replace(call_of(name, thing), "")
        assert [each for each in inspect.signature(thing).parameters if f"`{each}`" not in prose] == []
    if inspect.isclass(thing) and thing not in (trainer.Csv, trainer.TensorBoard, trainer.Wandb):
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        for member in {*dir(thing), *(field.name for field in fields)}:
            method = getattr(thing, member, None)
            if not member.startswith("_"):
                assert (call_of(member, method) if inspect.isfunction(method) else f"`{member}`") in prose
