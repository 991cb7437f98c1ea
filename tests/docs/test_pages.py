"""The code in the manual runs. support/pages.py describes the convention."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

from support import Stack, eventually
from support.pages import read_page

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OTHERS = [ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/internals/*.md")), *sorted(ROOT.glob("examples/*.md"))]
PAGES = list(map(read_page, MANUAL + OTHERS))
PROGRAMS = [page for page in PAGES if any(step.runs and step.language == "python" for step in page.steps)]


def run(stack, path, **options):
    stack.env["PYTHONPATH"] = str(ROOT / "tests")
    return stack.run(sys.executable, "-m", "support.pages", path, **options)


@pytest.mark.parametrize("page", PROGRAMS, ids=lambda page: page.path.stem)
def test_the_code_on_the_page_runs(postgres, page):
    with Stack(postgres, queue=page.settings.get("queue", "redis")) as stack:
        stack.serve(ready=False)
        run(stack, page.path)

        def is_drained():
            status = stack.status()
            return status["running"] and not any(queue["depth"] for queue in status["queues"])

        eventually(is_drained, "the queue drains")
        failed = stack.sql("table pgsluice.failed")
        assert len(failed) == int(page.settings.get("failed", 0)), failed


def test_excerpts_match_their_files():
    excerpts = [(page, step) for page in PAGES for step in page.steps if "from" in step.marks]
    assert excerpts
    for page, step in excerpts:
        source = (ROOT / step.marks["from"]).read_text()
        indented = (textwrap.indent(step.code, " " * width) for width in (0, 4, 8))
        assert any(code in source for code in indented), f"{page.path}:{step.line} is out of date"


def anchors_in(path):
    headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


def test_links_lead_to_files_and_their_headings():
    links = [
        (page.path, *link)
        for page in PAGES
        for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.path.read_text())
    ]
    targets = [(path.name, path.parent / name if name else path, anchor) for path, name, anchor in links]
    assert targets
    assert [each for each in targets if not each[1].exists() or (each[2] and each[2] not in anchors_in(each[1]))] == []


def test_the_manual_is_short():
    assert sum(len(path.read_text().split()) for path in MANUAL) <= 18_000


def test_a_broken_block_fails_with_its_line_on_the_page(stack):
    page = stack.folder / "page.md"
    page.write_text("<!-- skip: a fragment -->\n```python\nskipped()\n```\n\n```python\nbroken()\n```\n")
    done = run(stack, page, check=False)
    assert done.returncode == 1
    assert 'page.md", line 7' in done.stderr
