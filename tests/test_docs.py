"""Runs the examples of the README and of docs/, and holds the reference pages to the code.

Every block that is fenced as `python` runs on its own, with the tiny checkpoint in place of each
"HuggingFaceTB/..." string. It may use `await` at its top level, and has `asyncio` and an open `engine`
without defining them. Fence a block that cannot run like this as `py`.
"""

import ast
import asyncio
import dataclasses
import inspect
import re
import runpy
from pathlib import Path

import httpx
import pytest

from headrace.pipeline import EngineInfo, GenerationConfig, Result, Sequence, StageStats, Stats, Usage
from headrace.pipeline.settings import Settings
from support.commands import serving

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
HUB_ID = re.compile(r'"HuggingFaceTB/[^"]+"')


def examples():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        text = page.read_text()
        for block in EXAMPLE.finditer(text):
            above = text.count("\n", 0, block.start(1))
            # The blank lines make a traceback point into the page.
            yield pytest.param(page, "\n" * above + block[1], id=f"{page.name}:{above + 1}")


async def run(page, source, tiny, engine):
    source = HUB_ID.sub(lambda _: repr(str(tiny)), source)
    code = compile(source, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    names = {"__name__": "__main__", "asyncio": asyncio, "engine": engine}
    if code.co_flags & inspect.CO_COROUTINE:
        await eval(code, names)
    else:  # It may start a loop of its own.
        await asyncio.to_thread(exec, code, names)
    return names


@pytest.mark.parametrize(("page", "source"), list(examples()))
async def test_an_example_runs(page, source, tiny, engine):
    await run(page, source, tiny, engine)


async def test_the_fastapi_example_serves(tiny):
    page = ROOT / "docs/guide/application.md"
    (source,) = (block for block in EXAMPLE.findall(page.read_text()) if "FastAPI(" in block)
    app = (await run(page, source, tiny, None))["app"]
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
    async with app.router.lifespan_context(app), client:
        response = await client.get("/continue", params={"text": "Hello"})
        assert (response.status_code, app.state.engine.stats().prompt_tokens) == (200, 5)


def test_the_openai_example_gets_an_answer(tiny):
    page = ROOT / "docs/guide/serve.md"
    (source,) = re.findall(r"^```py\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    with serving(tiny, "--served-model-name", "smol", "--kv-cache-tokens", 1024) as server:
        exec(compile(source.replace("http://127.0.0.1:8000", server.url), page, "exec"), {})
        assert server.wait_for("request.finished")["output_tokens"] > 0


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()
    for path, text in pages.items():
        assert path.read_text() == text, f"{path.name} is out of date. Run .venv/bin/python docs/generate.py"


def test_every_option_setting_and_field_is_documented():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/reference/**/*.md"))
    reports = (EngineInfo, Result, Sequence, StageStats, Stats, Usage)
    names = [*GenerationConfig.model_fields, *Settings.model_fields]
    names += [field.name for report in reports for field in dataclasses.fields(report)]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = (str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))
    assert [page for page in pages if f"({page})" not in readme] == []


def test_every_link_has_its_target():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_every_file_that_the_manual_names_exists():
    path = re.compile(r"`((?:ops|pipeline|stages|models|tests|benchmarks|examples)/[\w./]*)`")
    named = {name for page in ROOT.glob("docs/**/*.md") for name in path.findall(page.read_text())}
    assert "stages/dispatcher.py" in named
    assert [name for name in named if not (ROOT / name).exists()] == []
