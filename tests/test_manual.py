import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


# The page on models has tests of its own.
@pytest.mark.parametrize(
    "page", [x for x in PAGES if examples(x) and x.name != "models.md"], ids=lambda page: page.name
)
def test_the_examples_run_in_float32_and_give_no_nan(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    with jax.enable_x64(False):
        exec(compile("\n".join(examples(page)), page.name, "exec", dont_inherit=True), names)
    plt.close("all")
    leaves = jax.tree.leaves([x for name, x in names.items() if not name.startswith("_")])
    arrays = [x for x in leaves if isinstance(x, jax.Array) and x.dtype == "float32"]
    assert arrays
    assert not any(jax.numpy.isnan(x).any() for x in arrays)


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
