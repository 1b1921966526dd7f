"""A parameter reaches its notebook with the type that the notebook declares."""

import json
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

import anvil

PARAMETERS = 'tag: str = None\nratio: float = None\nstrict: bool = False\nlabel = "a"\nuntyped = None'
TEXT_VALUES = ["1.10", "1e3", "1e-3", "007", "true", "null", "1234567", "12e4567", "-0"]


def write_echo_notebook(parameters=PARAMETERS, names=("tag", "ratio", "strict", "label", "untyped")):
    """Write a notebook that reports the values of its parameters."""
    cells = [
        nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell("from anvil.lab import notebook as nb\nnb.start()"),
        nbformat.v4.new_code_cell(f"nb.conclude('Done.', values=[{', '.join(names)}])"),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), "echo.ipynb")
    return "echo.ipynb"


def run_echo_report(cli, path, arguments):
    result = cli("report", path, *(part for pair in arguments.items() for part in ("-p", *pair)))
    assert result.status == 0, result.err
    return json.loads(Path("reports/echo.json").read_bytes())["values"]


def test_review_report_reviews_tag_1_10_not_1_1(cli, repo):
    repo.commit({"README.md": "Base.\n"})
    for tag, path in (("1.1", "old.py"), ("1.10", "new.py")):
        repo.commit({path: "value = 1\n"})
        subprocess.run(["git", "-C", repo, "tag", tag], check=True)
    assert cli("report", "review", "-p", "repo", repo, "-p", "target", "1.10").status == 0
    candidates = json.loads(Path("reports/review.json").read_bytes())["candidates"]
    assert [candidate["path"] for candidate in candidates] == ["new.py"]


def test_text_parameters_stay_text(cli):
    arguments = {f"text_{index}": value for index, value in enumerate(TEXT_VALUES)}
    path = write_echo_notebook("\n".join(f"{name}: str | None = None" for name in arguments), arguments)
    assert run_echo_report(cli, path, arguments) == TEXT_VALUES


def test_other_parameters_are_converted_by_annotation_or_default(cli):
    arguments = {"tag": '["a", "1.10"]', "ratio": "0.70", "strict": "true", "label": "true", "untyped": "3"}
    assert run_echo_report(cli, write_echo_notebook(), arguments) == [["a", "1.10"], 0.7, True, "true", 3]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ratio", "high", "ratio: expected float, got str 'high'"),
        ("strict", "1", "strict: expected bool"),
        ("tag", "[1.10]", "tag: expected str, got float 1.1"),
        ("untyped", "1.10", "could be text or the number 1.1"),
    ],
)
def test_wrong_or_ambiguous_value_is_rejected(cli, name, value, message):
    result = cli("report", write_echo_notebook(), "-p", name, value)
    assert result.status == 2 and message in result.err
    assert not Path("reports").exists()


def test_python_api_rejects_number_for_text_parameter():
    with pytest.raises(anvil.InputError, match="target: expected str, got float"):
        anvil.report("review", target=1.10)


def test_papermill_rejects_converted_text_and_accepts_raw_text():
    command = [sys.executable, "-m", "papermill", write_echo_notebook(), "out.ipynb"]
    process = subprocess.run([*command, "-p", "tag", "1.10"], capture_output=True, text=True)
    assert process.returncode and "-r tag VALUE" in process.stderr
    process = subprocess.run([*command, "-r", "tag", "1.10"], capture_output=True, text=True, check=True)
    assert "unknown parameter" not in process.stderr
    (output,) = nbformat.read("out.ipynb", as_version=4).cells[-1].outputs
    assert output.metadata.anvil["values"][0] == "1.10"
