"""The manual's code runs, and prints what the manual says.

`python tests/test_manual.py PAGE ...` writes those results, and the pictures, anew.
"""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

from plefka import Branch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
STEP = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?(?:\n\n!\[.*?\]\((.*?)\))?", re.S)
NUMBER = re.compile(r"-?\d+\.\d+")


def steps(page):
    return [*STEP.finditer(page.read_text(encoding="utf-8"))]


def run(step, names):
    with jax.enable_x64(False), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(step[1], "<manual>", "exec", dont_inherit=True), names)
    return printed.getvalue()


def agree(found, stated):
    """Check that the words are equal, and that decimals agree to one unit of their last place."""
    assert NUMBER.sub("#", found).split() == NUMBER.sub("#", stated).split()
    for a, b in zip(NUMBER.findall(found), NUMBER.findall(stated), strict=True):
        assert abs(float(a) - float(b)) < 1.5 * 0.1 ** len(b.partition(".")[2]), (found, stated)


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if steps(x)], ids=lambda page: page.name)
def test_the_examples_run_in_float32_and_give_their_results(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    # The longer examples of the page on models have tests of their own.
    chosen = steps(page)[: 1 if page.name == "models.md" else None]
    for step in chosen:
        printed = run(step, names)
        if step[2] is not None:
            agree(printed, step[2])
    plt.close("all")
    assert any(step[2] for step in chosen)
    results = [x for name, x in names.items() if not name.startswith("_")]
    leaves = jax.tree.leaves([x for x in results if not isinstance(x, Branch)])  # padded with NaN
    arrays = [x for x in leaves if isinstance(x, jax.Array) and x.dtype == "float32"]
    assert not any(jax.numpy.isnan(x).any() for x in arrays)


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def rewrite(page):
    names, text, found = {"__name__": "__main__"}, page.read_text(encoding="utf-8"), steps(page)
    for step in found[: max(k for k, x in enumerate(found, 1) if x[2] is not None)]:
        printed = run(step, names)
        if step[2] is not None:
            old = f"{step[1]}```\n\n```text\n"
            text = text.replace(old + step[2], old + printed)
        if step[3] and plt.get_fignums():
            plt.savefig(page.parent / step[3])
        plt.close("all")
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    plt.rc("figure", figsize=(5.5, 3.6), dpi=80, **{"constrained_layout.use": True})
    for page in [Path(name).resolve() for name in sys.argv[1:]]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            rewrite(page)
