"""Every example in the manual runs, each page in an interpreter of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BRIDGES = ROOT / "docs" / "bridges.md"  # It needs PyTorch and JAX, so tests/bridge runs it.


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def run_examples(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(examples(page)), "utf-8")
    for source in examples(page, "c"):
        (tmp_path / "kernels.c").write_text(source, "utf-8")
        build = re.search("`(cc .*?)`", page.read_text("utf-8"))[1]
        subprocess.run(build.split(), cwd=tmp_path, check=True)
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != BRIDGES and examples(page)], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


def test_the_readme_shows_the_report_that_its_example_prints(tmp_path):
    def rounded(text):  # The last digits depend on the processor.
        return re.sub(r"(\.\d{5})\d+", r"\1", text).split()

    (shown,) = examples(PAGES[0], "text")
    assert rounded(run_examples(PAGES[0], tmp_path)) == rounded(shown)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("backends/*/README.md")], ids=lambda p: p.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)


def test_the_manual_names_everything_that_no_release_has_yet():
    words = set(re.findall(r"\w+", " ".join(page.read_text("utf-8") for page in PAGES)))
    lists = ROOT / "tests" / "compatibility"
    added, released = (
        set(re.findall(r"^(?:op )?([\w.]+)", (lists / file).read_text("utf-8"), re.M))
        for file in ("added.txt", "released/surface.txt")
    )
    names = {name: name.rpartition(".")[2] for name in added - released}
    assert not [name for name, last in names.items() if last[0] != "_" and last not in words]
