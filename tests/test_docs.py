"""The manual is checked against what runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from natter.runtime.config import Config, load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?P<skipped><!-- not run -->\n)?^```(?P<language>\w+)\n(?P<text>.*?)^```", re.M | re.S)


def blocks(language):
    return [
        pytest.param(block["text"], id=f"{page.name}:{len(block.string[: block.start()].splitlines()) + 1}")
        for page in PAGES
        for block in BLOCK.finditer(page.read_text())
        if block["language"] == language and not block["skipped"]
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}

    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr


def test_the_tutorial_ends_with_passing_tests(tmp_path):
    found = BLOCK.finditer((ROOT / "docs/tutorial.md").read_text())
    tool, tools_section, test = (block["text"] for block in found if block["language"] != "sh")
    subprocess.run([sys.executable, "-m", "natter", "init"], cwd=tmp_path, check=True)
    tools, config = tmp_path / "tools.py", tmp_path / "natter.toml"
    tools.write_text(tools.read_text() + tool)
    config.write_text(config.read_text().partition("[tools]")[0] + tools_section)
    (tmp_path / "test_delete.py").write_text(test)

    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)

    assert "4 passed" in done.stdout, done.stdout


@pytest.mark.parametrize("text", blocks("toml"))
def test_toml_examples_load(text, tmp_path):
    (tmp_path / "natter.toml").write_text(text)

    assert load_config(tmp_path / "natter.toml", {}) != Config()


def test_every_configuration_key_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    keys = []
    for section in msgspec.inspect.type_info(Config).fields:
        table = getattr(section.type, "item_type", section.type)
        keys += [f"{section.name}.{field.name}" for field in getattr(table, "fields", ())]

    assert [key for key in keys if f"`{key}" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], anchor
