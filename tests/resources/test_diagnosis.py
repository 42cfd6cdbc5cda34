from tests.cli.test_doctor import run_doctor
from tests.resources.support import put, skill


async def test_the_doctor_counts_what_loads_and_names_what_does_not(rig, tmp_path):
    put(tmp_path, {"Wine/SKILL.md": skill(), "bad/SKILL.md": "x", ".old/a/SKILL.md": skill(), ".draft.md": skill()})

    status, output = await run_doctor(rig.sections(resources={"skills": [str(tmp_path)]}, mcp=[]))

    assert status == 0, output
    for line in (
        "ok    resources: skills: 1, templates: 0",
        f"ok    resource {tmp_path}/Wine/SKILL.md: loaded, but the name",
        f"skip  resource {tmp_path}/bad/SKILL.md: skipped: the front matter has no `description`",
        f"skip  resource {tmp_path}/.old: skipped: its name starts with a dot",
        f"skip  resource {tmp_path}/.draft.md: skipped: its name starts with a dot",
    ):
        assert line in output
