import importlib.util
from pathlib import Path

import pytest

from brain.errors import ConfigError, ToolError
from brain.patterns import CodeAgent, ReActAgent
from brain.testing import ToolCall
from brain.tools import skills
from tests import pictures
from tests.parts import in_turn


def add(folder, name="mend", front=None, body="Use glue.", encoding="utf-8", newline="\n"):
    front = f"name: {name}\ndescription: Mends things." if front is None else front
    (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / name / "SKILL.md").write_text(f"---\n{front}\n---\n{body}", encoding, newline=newline)
    return folder / name


def listed(*folders):
    return [line for each in skills(*folders) for line in each.description.splitlines()[1:]]


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (ReActAgent, ToolCall("read_skill", {"name": "mend"})),
        (CodeAgent, "```python\nread_skill('mend')\n```"),
    ],
)
def test_a_model_sees_names_and_descriptions_and_reads_the_rest_when_it_asks(tmp_path, kind, call):
    (add(tmp_path) / "glues.md").write_text("Epoxy.")
    kind(skills(tmp_path), model=(model := in_turn(call, "Done."))).run("Go.")
    first, second = (f"{call.tools} {list(call)}" for call in model.calls)
    assert "mend: Mends things." in first and "glue" not in first
    assert "Use glue." in second and "glues.md" in second and "Epoxy" not in second


def test_a_skills_files_are_read_and_nothing_outside_it(tmp_path):
    (assets := add(tmp_path) / "assets").mkdir()
    add(tmp_path, "other")
    (assets / "how.png").write_bytes(pictures.image())
    (assets / "link").symlink_to(tmp_path / "other/SKILL.md")
    [read] = skills(tmp_path)
    assert read.invoke({"name": "mend", "path": "assets/how.png"}).attachments
    assert read("mend", "assets").splitlines() == ["assets/how.png", "assets/link"]
    for path in "../other/SKILL.md", "assets/link", str(tmp_path / "other/SKILL.md"):
        with pytest.raises(ToolError, match="outside"):
            read("mend", path)
    with pytest.raises(ToolError, match=r"The skills are \['mend', 'other'\]"):
        read("..")


@pytest.mark.parametrize(
    ("description", "read"),
    [
        ("Use it when: a cup breaks", "Use it when: a cup breaks"),
        ("Use it when:\n  a cup breaks\nmetadata:\n  v: 1.0", "Use it when: a cup breaks"),
        (">-\n  Mends\n  cups.\nlicense: MIT", "Mends cups."),
        ("|\n  Mends\n  ---\n  cups.", "Mends --- cups."),
        ('"Mends \\"cups\\": für"', 'Mends "cups": für'),
        ("`mend` cups\nargument-hint: [file] [mode]", "`mend` cups"),
        ("no\nallowed-tools: Bash(git:*) Read", "no"),
    ],
)
@pytest.mark.parametrize("saved", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_front_matter_is_read_as_people_write_it(tmp_path, caplog, description, read, saved):
    add(tmp_path, "mend", f"name: mend\ndescription: {description}", "A\n---\nB", *saved)
    assert listed(tmp_path) == [f"- mend: {read}"] and not caplog.text


@pytest.mark.parametrize(
    ("front", "why"),
    [
        ("name: bad", "needs a description"),
        ("name: bad\ndescription: [a, b]", "needs a description"),
        ("description: x", "needs a name"),
        ("just words", "needs a name"),
        ("name: bad\ndescription: 'open", "YAML cannot be read"),
        ("name: bad\ndescription: " + "[" * 5000, "YAML cannot be read"),
        ("name: mend\ndescription: x", "has the name 'mend' too"),
        (None, "must begin with YAML"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_skill_is_named_and_the_others_are_loaded(tmp_path, caplog, front, why):
    add(tmp_path)
    broken = add(tmp_path, "worn", front) / "SKILL.md"
    if front is None:
        broken.write_text("# No front matter")
    assert listed(tmp_path) == ["- mend: Mends things."]
    assert str(broken) in caplog.text and why in caplog.text


@pytest.mark.parametrize(
    ("folder", "front", "why"),
    [
        *((name, None, "lower-case") for name in ("Mend", "-mend", "a--b", "a_b")),
        ("a" * 65, None, "name is over 64"),
        ("mend", "name: fix\ndescription: x", "that of its folder"),
        ("mend", f"name: mend\ndescription: {'x' * 1025}", "description is over 1024"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_one_that_only_breaks_a_limit_is_named_and_loaded(tmp_path, caplog, folder, front, why):
    add(tmp_path, folder, front)
    assert len(listed(tmp_path)) == 1 and why in caplog.text and folder in caplog.text


def test_skills_are_found_in_groups_through_links_and_in_several_folders(tmp_path, caplog):
    add(tmp_path / "ours/group", "a")
    add(tmp_path / "ours", "manual", "name: manual\ndescription: x\ndisable-model-invocation: True")
    (tmp_path / "ours/b").symlink_to(add(tmp_path / "elsewhere", "b"))
    (tmp_path / "ours/loop").symlink_to(tmp_path / "ours")
    names = [line[2] for line in listed(tmp_path / "ours", add(tmp_path, "c"))]
    assert names == ["b", "a", "c"] and not caplog.text


def test_a_missing_folder_is_refused_and_an_empty_one_gives_no_tool(tmp_path, caplog):
    with pytest.raises(ConfigError, match="There is no folder"):
        skills(tmp_path / "none")
    assert skills(tmp_path) == [] and "no skill" in caplog.text


@pytest.mark.parametrize("package", ["fastapi", "pydantic_ai", "playwright"])
def test_the_skills_that_public_packages_ship_are_read(package, caplog):
    mains = list(Path(importlib.util.find_spec(package).origin).parent.rglob("SKILL.md"))
    if not mains:
        pytest.skip(f"this release of {package} ships no skill")
    [read] = skills(*{main.parents[1] for main in mains})
    for main in mains:
        assert f"\n- {main.parent.name}: " in read.description
        assert read(main.parent.name).startswith(main.read_text("utf-8")[:500])
    assert not caplog.text
