import pytest

from natter.agent.errors import ConfigError
from natter.tools.loading import load_tools
from natter.tools.settings import ToolSettings
from tests.tools.support import says

HEADER = "from natter.tools.python import tool\n"


async def test_import_paths_come_first_then_a_folder_in_name_order(tmp_path):
    (tmp_path / "20_json.py").write_text(HEADER + "from ._shared import WORD\n@tool\ndef a(): return WORD\n")
    (tmp_path / "10-first.py").write_text(HEADER + "@tool\ndef z(): ...\ndef helper(): ...\n@tool\ndef y(): ...\n")
    (tmp_path / "30_again.py").write_text("from natter.tools.clock import getTime\n")
    (tmp_path / "_shared.py").write_text(HEADER + "WORD = 'shared'\n@tool\ndef hidden(): ...\n")
    tools = load_tools(ToolSettings(python=("natter.tools.clock", "platform:system"), folders=(str(tmp_path),)))
    assert [tool.name for tool in tools] == ["getTime", "system", "z", "y", "a"]
    assert await says(tools[-1]) == "shared"


@pytest.mark.parametrize("path", ["no_such_module", "natter.tools.clock:nothing", "json", "math:pi"])
def test_an_import_path_without_tools_names_the_key(path):
    with pytest.raises(ConfigError, match=f"tools.python: .*{path}"):
        load_tools(ToolSettings(python=(path,)))


@pytest.mark.parametrize("source", ["def broken(", "raise SystemExit(1)", HEADER + "@tool\ndef f(*a): ..."])
def test_a_broken_file_is_named(tmp_path, source):
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(ConfigError, match=r"tools\.folders: cannot load .*bad\.py"):
        load_tools(ToolSettings(folders=(str(tmp_path),)))


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"tools\.folders: .*missing"):
        load_tools(ToolSettings(folders=(str(tmp_path / "missing"),)))
