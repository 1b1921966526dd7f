"""A real model over HTTP. It is too small to review well, so these tests cover only the integration."""

import json
import os

import pytest

import anvil
from tests.support import llama
from tests.support.samples import DIFF, FINDING

pytestmark = pytest.mark.xdist_group("llama")

LLAMA_OPTIONS = {"input": DIFF, "model": "openai-chat:smollm", "temperature": 0, "max_output_tokens": 150}


@pytest.fixture(scope="module")
def base_url(tmp_path_factory):
    try:
        with llama.run_llama_server(tmp_path_factory.mktemp("llama") / "server.log") as address:
            yield address
    except llama.LlamaUnavailable as reason:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"NO REAL MODEL WAS TESTED: {reason}")


@pytest.fixture(autouse=True)
def set_base_url(base_url, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", base_url)


def test_llama_finding_is_anchored_verified_and_cached(tmp_path):
    # The model is too small to find the defect, so it is dictated. The verifier prompt is the default.
    (tmp_path / "review.md").write_text("You review code.")
    (tmp_path / "review-contract.md").write_text(
        f"Reply with exactly this JSON: {json.dumps({'findings': [FINDING]})}"
    )
    options = {
        **LLAMA_OPTIONS,
        "prompts": tmp_path,
        "without_rules": [rule.name for rule in anvil.plan(input=DIFF).rules],
    }
    run = anvil.review(**options)
    assert run.status == "complete", run.problems
    assert (run.findings[0].anchor.start, run.usage.requests) == (2, 2)
    assert run.findings[0].verdict != "not-verified"
    second_run = anvil.review(**options)
    assert (second_run.usage.requests, second_run.findings) == (0, run.findings)


def test_the_default_prompt_tools_and_schema_are_accepted_and_a_cut_reply_is_a_failure():
    run = anvil.review(**LLAMA_OPTIONS | {"max_output_tokens": 4})
    assert (run.status, run.usage.requests, run.usage.output_tokens) == ("failed", 2, 8)
    assert "cut off" in run.problems[0].reason and run.problems[0].raw.startswith("{")


def test_a_context_window_that_is_too_small_is_not_a_clean_review(tmp_path, monkeypatch):
    with llama.run_llama_server(tmp_path / "server.log", context_tokens=256) as address:
        monkeypatch.setenv("OPENAI_BASE_URL", address)
        run = anvil.review(**LLAMA_OPTIONS)
    assert run.status == "failed" and "exceeding its context window" in run.problems[0].reason
