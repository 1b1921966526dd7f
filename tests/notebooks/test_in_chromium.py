import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from anvil.datasets.from_labels import load_stored_labels
from anvil.engine.settings import Settings
from anvil.filesystem import get_bundled_directory
from anvil.lab.reports.jobs import NOTEBOOKS
from anvil.reporting.html import VEGA_LITE
from tests.support.browser import open_tab
from tests.support.reviews import MARKUP, run_scripted_review

MARKS = "svg g.role-mark > :is(path, line, text)"


def test_every_report_opens_offline_with_every_chart_drawn(cli):
    out = Path("reports").absolute()
    with open_tab(out.as_uri()) as tab:
        result = cli("report")
        assert result.status == 0, result.err
        tab.page.goto((out / "index.html").as_uri())
        links = tab.page.locator("a.report").evaluate_all("links => links.map(link => link.href)")
        assert links == [(out / f"{name}.html").as_uri() for name in NOTEBOOKS]
        for name, link in zip(NOTEBOOKS, links, strict=True):
            tab.page.goto(link)
            tab.page.wait_for_function("!document.querySelector('.chart[data-redraw]')")
            cells = json.loads((out / f"{name}.ipynb").read_bytes())["cells"]
            outputs = [output for cell in cells for output in cell.get("outputs", ())]
            kinds = [kind for output in outputs for kind in output.get("data", [output["output_type"]])]
            assert not [kind for kind in kinds if "widget" in kind or kind == "error"], name
            charts = tab.page.locator(".chart").all()
            assert len(charts) == kinds.count(VEGA_LITE) > 0, name
            for chart in charts:
                assert chart.locator(MARKS).count() and chart.bounding_box()["height"] > 60, name
            conclusion = json.loads((out / f"{name}.json").read_bytes())["conclusion"]
            assert tab.page.locator(".conclusion").first.text_content() == conclusion
            assert re.search(r"\d", conclusion), name
        assert (tab.blocked_requests, tab.errors) == ([], [])

        tab.page.goto(links[0])
        review = json.loads((out / "review.json").read_bytes())
        assert tab.page.locator(".card").count() == len(review["findings"]) > 0
        for finding in review["findings"]:
            marked = tab.page.locator(".card", has_text=finding["message"]).locator(".quoted .gutter")
            if start := finding["anchor"]["start"]:
                assert marked.first.text_content().split()[0] == str(start)
        recording = (get_bundled_directory("fixtures") / "demo" / "replies.jsonl").read_text(encoding="utf-8")
        assert json.loads(recording.split("\n")[0])["producer"] in tab.page.locator("main").text_content()


def test_model_and_input_text_is_escaped_in_a_report(cli, server):
    out = Path("reports").absolute()
    with open_tab(out.as_uri()) as tab:
        assert cli("report", "review", "-p", "run", run_scripted_review(server).id).status == 0
        tab.page.goto((out / "review.html").as_uri())
        escaped_markup = MARKUP.replace("\x1b", "\\x1b")
        assert tab.page.locator(".message", has_text=escaped_markup).count() == 1
        assert tab.page.locator(".code", has_text=escaped_markup).count() > 0
        tab.page.locator(".card").get_by_role("button", name="review #1").first.click()
        tab.page.locator(":popover-open summary", has_text="User prompt").click()
        assert escaped_markup in tab.page.locator(":popover-open").inner_text()
        assert tab.page.locator("img").count() == 0 and not tab.page.evaluate("window.hit")


@pytest.fixture
def lab_server(tmp_path):
    """Start `anvil lab` without the user's Jupyter settings, and yield its URL and token."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    token = secrets.token_hex()
    environment = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    environment |= {"IPYTHONDIR": str(tmp_path / "ipython"), "JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "anvil", "lab", "--no-browser", f"--port={port}"]
    command += ["--", "--allow-root", "--ip=127.0.0.1"]
    log = tmp_path / "lab.log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=os.environ | environment, stderr=file) as process,
    ):
        try:
            while not (address := re.search(r"(?s)is running at.*?(http://127.0.0.1:\d+)", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield address[1], token
        finally:
            process.terminate()


def run_notebook(page, lab_server, name):
    """Open a notebook alone, and choose Run All Cells."""
    page.goto(f"{lab_server[0]}/lab/workspaces/{name}/tree/{name}.ipynb?token={lab_server[1]}")
    page.get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text("Run All Cells", exact=True).click()
    page.locator(".jp-OutputArea .conclusion").last.wait_for(state="attached")


def test_a_slider_moves_and_a_label_is_saved_in_jupyterlab(lab_server):
    from playwright.sync_api import expect

    with open_tab(lab_server[0]) as tab:
        page = tab.page
        run_notebook(page, lab_server, "review")
        expect(page.locator(".vega-embed :is(canvas, svg)").first).to_be_attached(timeout=60_000)
        page.locator(".card").get_by_role("button", name="review #").first.click()
        expect(page.locator(":popover-open .section-reply").first).to_be_in_viewport()
        page.locator(":popover-open").get_by_role("button", name="Close").click()
        page.get_by_role("button", name="Wrong").click()
        page.get_by_text("Saved as wrong.").wait_for()
        (label,) = load_stored_labels(Settings(store=Path("anvil-notebooks/.anvil")))
        assert label.label == "wrong"
        page.get_by_role("button", name="Previous").click()
        page.locator(".widget-html .message", has_text=label.description).wait_for()

        run_notebook(page, lab_server, "calibrate")
        controls = page.locator(".jp-OutputArea-output", has=page.locator(".widget-slider")).first
        handle, output = controls.locator(".noUi-handle").first, controls.locator(".widget-html").first
        handle.hover()
        before, track = output.text_content(), controls.locator(".noUi-base").first.bounding_box()
        page.mouse.down()
        page.mouse.move(track["x"] + 0.97 * track["width"], track["y"], steps=3)
        page.mouse.up()
        expect(output).not_to_have_text(before, timeout=60_000)
        assert tab.blocked_requests == []
