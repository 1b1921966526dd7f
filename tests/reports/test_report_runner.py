import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest

import anvil
from anvil.lab.reports.jobs import NOTEBOOKS, CommandLineValue, plan_jobs
from tests.support.model_server import ErrorReply
from tests.support.reviews import DIFF, MODEL

KEY = "sk-" + "proj-" + "a1B2c3D4" * 4


def write_notebook(path, *code):
    """A small notebook of the user's own, with the parameters `size` and `name`."""
    cells = [
        nbformat.v4.new_markdown_cell("# How big?"),
        nbformat.v4.new_code_cell("size = 1\nname = None", metadata={"tags": ["parameters"]}),
        *map(nbformat.v4.new_code_cell, code),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path


@pytest.fixture
def user_notebook():
    setup_code = "from anvil.lab import notebook as nb\nnb.start()"
    return write_notebook("own.ipynb", setup_code, "nb.conclude(f'It is {12 // size}.', live=nb.is_live())")


def test_a_grid_makes_a_report_for_each_value_and_one_failure_loses_no_other(cli, user_notebook):
    process = cli(
        "report", user_notebook, *("-p", "size", 2, "-p", "size", 0, "-p", "size", 3), "-p", "name", "<b>x"
    )
    assert process.status == 3 and "own-0: ZeroDivisionError" in process.err
    expected_files = {f"own-{size}.{suffix}" for size in (2, 3) for suffix in ("ipynb", "html", "json")}
    assert set(os.listdir("reports")) == expected_files | {"index.html", "own-0.failed.ipynb", ".gitignore"}
    result = json.loads(Path("reports/own-3.json").read_text())
    assert (result["conclusion"], result["live"]) == ("It is 4.", False)
    assert result["notebook"]["parameters"] == {"size": 3, "name": "<b>x"}
    nbformat.validate(nbformat.read("reports/own-3.ipynb", as_version=4))

    Path(user_notebook).write_bytes(
        b"\xef\xbb\xbf" + Path(user_notebook).read_bytes().replace(b"\n", b"\r\n")
    )
    (later,) = anvil.report(user_notebook, size=12)
    assert later.conclusion == "It is 1."
    index = Path("reports/index.html").read_text()
    assert all(f"It is {n}." in index for n in (6, 4, 1)) and "<b>x" not in index


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["review", "-p", "modle", "checks"], "Did you mean 'model'?"),
        (["-p", "datset", "martian"], "Did you mean 'dataset'?"),
        (["reveiw"], "Did you mean 'review'?"),
        (["absent.ipynb"], "absent.ipynb"),
        (["review", "-p", "api_key", "abc"], "Set keys in the environment"),
        (["review", "-p", "model", KEY], "Set keys in the environment"),
        (["review", "-p", "model", "openai:x?k=unusual-but-secret"], "Set keys in the environment"),
        (["review", "-p", "input", "-"], "no standard input"),
    ],
)
def test_bad_usage_writes_nothing(cli, monkeypatch, arguments, expected_message):
    monkeypatch.setenv("LOCAL_API_KEY", "unusual-but-secret")
    result = cli("report", *arguments)
    assert (result.status, os.listdir()) == (2, [])
    assert expected_message in result.err and KEY not in result.err and "Traceback" not in result.err


def test_input_error_subclass_is_reported_without_traceback(cli):
    raising = "from anvil.packs.loader import PackError\nraise PackError('Fix the pack.')"
    result = cli("report", write_notebook("own.ipynb", raising))
    assert (result.status, result.err, os.listdir()) == (2, "anvil: own: Fix the pack.\n", ["own.ipynb"])


def test_a_report_never_overwrites_the_users_own_file(cli, user_notebook):
    before = Path(user_notebook).read_bytes()
    result = cli("report", user_notebook, "--out", ".")
    assert result.status == 2 and "would be overwritten" in result.err
    assert Path(user_notebook).read_bytes() == before


def test_each_notebook_takes_only_its_own_parameters_and_ids_stay_text():
    jobs = plan_jobs([], {"target": list(map(CommandLineValue, ["0123456", "12e4567", "a/b", "a:b"]))})
    assert {job.notebook.stem for job in jobs} == set(NOTEBOOKS)
    assert [job.parameters["target"] for job in jobs[:4]] == ["0123456", "12e4567", "a/b", "a:b"]
    assert len({job.name for job in jobs}) == len(jobs)
    assert [(job.name, job.parameters) for job in jobs if job.notebook.stem == "tune"] == [("tune", {})]


def test_review_imports_nothing_from_working_directory_and_reports_failure(cli, server):
    for module in ("anvil", "ipykernel_launcher", "polars"):
        Path(f"{module}.py").write_text("raise SystemExit('The reviewed directory was imported.')\n")
    Path("change.diff").write_text(DIFF)
    server.script = lambda request: ErrorReply(400)
    result = cli("report", "review", "-p", "input", "change.diff", "-p", "model", MODEL, "--out", "{out}")
    assert result.status == 3 and "FAILED" in result.out
    assert json.loads(Path("{out}/review.json").read_text())["target"] == "change.diff"


@pytest.mark.parametrize(
    ("parameter", "expected_message"),
    [(("sise", "2"), "Did you mean 'size'?"), (("name", KEY), "looks like a key")],
)
def test_papermill_rejects_unknown_and_secret_parameters(user_notebook, parameter, expected_message):
    command = [sys.executable, "-m", "papermill", user_notebook, "out.ipynb", "-p", *parameter]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode and expected_message in result.stderr


def test_an_interrupt_stops_the_kernel():
    work = "import os, pathlib, time\npathlib.Path('pid').write_text(str(os.getpid()))\ntime.sleep(90)"
    command = [sys.executable, "-m", "anvil", "report", write_notebook("slow.ipynb", work)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (Path("pid").exists() and Path("pid").read_text()):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)
