"""docs/operators.md follows the operator table. Running this file as a script rewrites it."""

import re
from pathlib import Path

import onnx

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/operators.md"
MARK = "<!-- The rest is generated: python tests/test_onnx_docs.py -->\n"


def rows(files):
    """The note of each operator, by name."""
    text = "".join(file.read_text() for file in files)
    found = re.findall(r'ROW\("(\w+)",((?:[^"()]|"[^"]*")*)\)', text)
    assert len(found) == text.count("ROW(")
    return {name: "".join(re.findall(r'"([^"]*)"', rest)) for name, rest in sorted(found)}


def section(title, operators):
    notes = [f"| {name} | {note} |\n" for name, note in operators.items() if note]
    table = "\n| Operator | Note |\n|---|---|\n" + "".join(notes) if notes else ""
    return f"\n## {title}\n\n{', '.join(operators)}.\n{table}"


def page():
    folder = ROOT / "src/onnx/ops"
    standard = rows(file for file in folder.glob("*.c") if not file.stem.startswith("microsoft"))
    defined = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    return (
        PAGE.read_text().partition(MARK)[0]
        + MARK
        + section("Standard operators", standard)
        + section("Operators of com.microsoft", rows(folder.glob("microsoft*.c")))
        + section("Standard operators that are refused", dict.fromkeys(sorted(defined - set(standard)), ""))
    )


def test_page_is_current():
    assert PAGE.read_text() == page(), f"run: python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(page())
