"""Links between the pages lead somewhere, and so do the pages that the source names."""

import re

import pytest

from tests.docs.pages import DOCS, MANUAL, PAGES, ROOT, prose

SOURCES = ("aggregator", "benchmarks", "blockq", "deploy", "producer", "scripts", "worker")
TEXT_FILES = (".py", ".lua", ".c", ".h", ".js", ".html", ".sh", ".yml", ".yaml", ".toml")


def exists(target, anchor):
    if not (anchor and target.exists()):
        return target.exists()
    titles = re.findall(r"^#+ (.*)", prose(target.read_text()), re.M)
    return anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert not [link for link in links(page) if not exists(*link)]


def test_readme_links_to_every_page():
    readme, *others = MANUAL
    assert {page.resolve() for page in others} <= {target for target, _ in links(readme)}


def test_pages_that_comments_and_help_texts_name_exist():
    files = [*ROOT.iterdir(), *(file for name in SOURCES for file in (ROOT / name).rglob("*"))]
    mentions = [
        (file, name, anchor)
        for file in files
        if file.suffix in TEXT_FILES or file.name in ("Makefile", "Dockerfile")
        for name, anchor in re.findall(r"docs/([\w-]+\.md)#?([\w-]*)", file.read_text())
    ]
    assert mentions
    assert not [(file, name) for file, name, anchor in mentions if not exists(DOCS / name, anchor)]
