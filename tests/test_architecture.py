import re

from seatrial.__main__ import PACKAGES, ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()


def test_the_architecture_page_lists_each_folder_and_names_no_path_that_is_missing():
    for package in PACKAGES:
        [row] = re.findall(rf"^\| `{package}/` .*", PAGE, re.MULTILINE)
        listed = set(re.findall(r"`(\w+)/`", row.split("|")[3]))
        assert listed == {path.name for path in (ROOT / package).iterdir() if path.is_dir()} - {"__pycache__"}
    paths = re.findall(r"`(\w+/\w[\w/.]*)`", PAGE)
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []
