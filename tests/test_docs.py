"""The examples in the docstrings, the README and the docs run, and print what they say."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib import pyplot

import jaxlogit as jl

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


def test_docstring_examples():
    names = {"jl": jl, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(jl.__path__, "jaxlogit.")]
    results = [doctest.testmod(module, extraglobs=names) for module in modules]
    pyplot.close("all")
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples(page):
    program = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    assert "assert " in program
    exec(compile(program, str(page), "exec"), {})
    pyplot.close("all")


def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "experiments" / "quickstart.py"))
    printed = capsys.readouterr().out
    assert "Gradient check passed" in printed and "CONVERGED" in printed
    assert float(re.search(r"accuracy: ([\d.]+)", printed)[1]) > 0.9


@pytest.mark.parametrize("module", ["", ".optim", ".plot", ".sklearn", ".formula"])
def test_every_public_name_has_an_example(module):
    module = importlib.import_module(f"jaxlogit{module}")
    named = {name: getattr(module, name) for name in module.__all__}
    assert [name for name, value in named.items() if callable(value) and ">>>" not in value.__doc__] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            file = page.parent / (target or page.name)
            assert file.exists(), (page.name, target)
            titles = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                page,
                anchor,
            )
