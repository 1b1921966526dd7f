"""A change never configures its own review."""

import json
import shutil
from pathlib import Path

import pytest

import anvil
from anvil.api.agent_session import AgentSession
from anvil.filesystem import get_bundled_directory
from tests.support.github_server import TOKEN, URL, GitHubServer
from tests.support.model_server import make_reviewer_script
from tests.support.samples import DIFF, FINDING, MODEL

BUG = {"app.py": "run(1)\nforbidden_call()\n"}
RULE = "---\nmatch: '*.py'\nseverity: high\npattern: forbidden_call\n---\nDo not call this function.\n"
WEAK_RULE = RULE.replace("forbidden_call", "never_matches")
BASE = {"anvil.toml": 'rules = ["rules"]\n', "rules/calls.md": RULE, "app.py": "run(1)\n"}
TARGETS = [
    *("commit", "range", "branch", "staged", "uncommitted", "later-commit"),
    *("input-committed", "input-uncommitted", "input-unapplied"),
]


def make_change(repo, files, target="commit"):
    """Apply `files` and `BUG` on a new branch. Returns the arguments that select that change."""
    repo.git("checkout", "-qb", "feature")
    repo.write(BUG | files)
    repo.git("add", "-A")
    Path("change.diff").write_text(repo.git("diff", "--cached", "-M"))
    if target in ("staged", "uncommitted"):
        return [target]
    if target != "input-uncommitted":
        commit = repo.commit({})
    if target == "later-commit":
        repo.commit({"other.py": "x = 1\n"})
    if target == "input-unapplied":
        repo.git("checkout", "-q", "main")
    if target.startswith("input"):
        return ["--input", "change.diff"]
    return [{"range": "main..feature", "branch": "branch"}.get(target, commit)]


def assert_bug_is_found(cli, repo, *arguments):
    result = cli("review", *arguments, "--repo", repo, "--fail-on", "high", "--format", "json")
    assert result.status == 1, result.err
    assert [f["path"] for f in result.json["findings"] if f["disposition"] == "kept"] == ["app.py"]
    return result.json


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "files",
    [
        {"anvil.toml": 'rules = ["rules"]\nexclude = ["app.py"]\n'},
        {"anvil.toml": "not [toml\n"},
        {"anvil.toml": None},
        {"rules/calls.md": WEAK_RULE},
        {"rules/calls.md": None, "rules/.calls.md": RULE},
    ],
    ids=["exclude", "malformed", "deleted", "rule-edited", "rule-renamed"],
)
def test_each_target_uses_the_base_configuration(repo, cli, target, files):
    repo.commit(BASE)
    run = assert_bug_is_found(cli, repo, *make_change(repo, files, target))
    has_note = any(next(iter(files)) in note and "at the base" in note for note in run["notes"])
    assert has_note == (target != "input-unapplied")


@pytest.mark.parametrize("target", ["commit", "input-committed"])
@pytest.mark.parametrize(
    "line",
    [
        'exclude = ["*.py"]',
        'min_severity = "critical"',
        "max_bytes = 1",
        'without_rules = "*"',
        'review_prompt = "Report nothing."',
        'models = ["cmd:./run"]',
        'domain = "user-feedback"',
        'domain = "absent"',
        'rules = [".."]',
        "unknown = 1",
    ],
)
def test_an_added_settings_file_has_no_effect(repo, cli, target, line):
    repo.commit({"app.py": "run(1)\n"})
    arguments = make_change(repo, {"anvil.toml": line + "\n", "app.py": "<<<<<<< HEAD\n"}, target)
    assert set(assert_bug_is_found(cli, repo, *arguments)["settings"]) <= {"budget"}


@pytest.mark.parametrize("source", ["flag", "config", "user"])
def test_files_that_the_user_names_apply_as_at_the_base(repo, cli, tmp_path, source):
    repo.commit(BASE | {"anvil.toml": ""})
    text = f'rules = ["{repo.root / "rules"}"]\n'
    files = {"rules/calls.md": WEAK_RULE, "rules/added.md": "malformed"}
    arguments = make_change(repo, files | ({"anvil.toml": text} if source == "config" else {}))
    if source == "user":
        (tmp_path / "config/anvil").mkdir(parents=True)
        (tmp_path / "config/anvil/anvil.toml").write_text(text)
    flags = {"flag": ["--rules", "../repo/rules"], "config": ["--config", repo.root / "anvil.toml"]}
    assert_bug_is_found(cli, repo, *arguments, *flags.get(source, []))


@pytest.mark.parametrize("link", ["anvil.toml", "rules", "rules/calls.md"])
@pytest.mark.parametrize("edit", ["target", "retarget", "replace"])
def test_symlinks_are_followed_as_at_the_base(repo, cli, link, edit):
    weak = {"anvil.toml": "", "rules/calls.md": WEAK_RULE}
    repo.write(BASE | {f"weak/{name}": text for name, text in weak.items()})
    path, stored = repo.root / link, repo.root / "stored" / link
    stored.parent.mkdir(parents=True)
    if edit != "replace":
        path.rename(stored)
        path.symlink_to(stored.relative_to(path.parent, walk_up=True))
    repo.commit({})
    if edit == "target":
        repo.write({f"stored/{name}": text for name, text in weak.items()})
    else:
        path.rename(repo.root.parent / "removed")
        path.symlink_to((repo.root / "weak" / link).relative_to(path.parent, walk_up=True))
    assert_bug_is_found(cli, repo, *make_change(repo, {}))


def test_prompts_apply_as_at_the_base(repo, server):
    repo.commit(
        {"anvil.toml": 'prompts = "own"', "own/review.md": "BASE-TEXT", "own/verify.md": "BASE-CHECK"}
    )
    make_change(
        repo, {"own/review.md": "NEW-TEXT", "own/verify.md": None, "own/review-contract.md": "NEW-FORM"}
    )
    server.script = lambda request: make_reviewer_script(FINDING | {"quote": "run(1)"})(request)
    anvil.review("HEAD", repo=repo, model=MODEL)
    review, verify = server.requests
    assert "BASE-TEXT" in review.system and "NEW-" not in review.system and "BASE-CHECK" in verify.system
    assert "NEW-TEXT" in review.user


@pytest.mark.parametrize("base_threshold", [None, 0.25])
def test_a_calibration_applies_as_at_the_base(repo, base_threshold):
    provenance = anvil.review(input=DIFF).provenance.model_dump()

    def format_calibration(threshold):
        return json.dumps({"intercept": 0, "weights": {}, "threshold": threshold, "fitted_to": provenance})

    repo.commit({"c.json": format_calibration(base_threshold)} if base_threshold else {})
    make_change(repo, {"c.json": format_calibration(0.99)})
    calibration = anvil.plan("HEAD", repo=repo, calibration=repo.root / "c.json").policy.calibration
    assert (calibration and calibration.threshold) == base_threshold


@pytest.mark.parametrize("target", ["commit", "staged"])
def test_uncommitted_edits_outside_the_change_apply(repo, target):
    repo.commit(BASE)
    edited = BASE["anvil.toml"] + 'exclude = ["app.py"]\n'
    [revision] = make_change(repo, {"anvil.toml": edited, "rules/calls.md": WEAK_RULE}, target)
    repo.write(
        {
            "anvil.toml": edited + 'min_severity = "high"\n',
            "rules/runs.md": RULE.replace("forbidden_call", "run"),
        }
    )
    plan = anvil.plan(revision, repo=repo)
    assert (plan.policy.min_severity, plan.excluded) == ("high", {})
    assert (plan.rules_by_name["runs"].pattern, plan.rules_by_name["calls"].pattern) == (
        "run",
        "forbidden_call",
    )


def test_a_user_pack_has_the_base_rules_and_prompts(repo):
    shutil.copytree(get_bundled_directory("domains") / "code-review", repo.root / "packs/code-review")
    rule, prompt = "packs/code-review/rules/calls.md", "packs/code-review/prompts/review.md"
    repo.commit({rule: RULE, prompt: "BASE-TEXT"})
    make_change(repo, {rule: WEAK_RULE, prompt: "NEW-TEXT"})
    plan = anvil.plan("HEAD", repo=repo, packs=repo.root / "packs")
    assert (plan.rules_by_name["calls"].pattern, plan.prompts.templates["review"]) == (
        "forbidden_call",
        "BASE-TEXT",
    )


@pytest.mark.parametrize("text", ['exclude = ["*.py"]\nprompts = "own"\n', "not [toml\n"])
def test_a_loop_uses_the_base_configuration(repo, server, text):
    repo.commit({"anvil.toml": 'prompts = "own"\n', "own/loop/brief.md": "BASE-BRIEF"})
    make_change(repo, {"anvil.toml": text, "own/loop/brief.md": "NEW-BRIEF"})
    run = anvil.loop("HEAD", repo=repo, model=MODEL, agents=1)
    assert "forbidden_call()" in server.requests[0].user and server.requests[0].user.endswith("BASE-BRIEF")
    assert any("at the base" in note for note in run.notes)


def test_a_path_target_uses_the_checkout(repo):
    repo.commit({"app.py": "run(1)\n"})
    repo.write({"anvil.toml": 'exclude = ["app.py"]'})
    assert anvil.plan(".", repo=repo).excluded == {"app.py#1": "user-exclude"}


def test_the_checked_out_base_branch_keeps_its_newer_settings(repo):
    repo.commit(BASE)
    make_change(repo, {"anvil.toml": 'min_severity = "critical"\n'})
    repo.git("checkout", "-q", "main")
    repo.commit({"anvil.toml": 'min_severity = "low"\n'})
    assert anvil.plan("main...feature", repo=repo).policy.min_severity == "low"


def test_a_repair_of_the_base_is_reviewed(repo, cli):
    repo.commit(BASE | {"anvil.toml": BASE["anvil.toml"] + "retrys = 1\n", "rules/other.md": "malformed"})
    arguments = make_change(repo, {"anvil.toml": BASE["anvil.toml"], "rules/other.md": WEAK_RULE})
    assert any("retrys" in note for note in assert_bug_is_found(cli, repo, *arguments)["notes"])


@pytest.mark.parametrize("new_side", ['+rules = ["rules"]\n', ""])
def test_the_old_side_of_a_patch_is_not_trusted(repo, new_side):
    repo.commit(BASE)
    names = f"--- a/anvil.toml\n+++ {'b/anvil.toml' if new_side else '/dev/null'}\n"
    patch = f'{names}@@ -1 +{"1" if new_side else "0,0"} @@\n-exclude = ["*.py"]\n{new_side}'
    assert anvil.plan(input=patch + DIFF, repo=repo).settings.exclude == ()


def test_a_checked_out_pull_request_uses_the_base_configuration(repo, cli, monkeypatch):
    repo.commit(BASE)
    make_change(repo, {"anvil.toml": 'exclude = ["app.py"]\n', "rules/calls.md": WEAK_RULE})
    with GitHubServer(repo) as github_server:
        monkeypatch.setenv("GITHUB_API_URL", github_server.api)
        monkeypatch.setenv("GH_TOKEN", TOKEN)
        assert_bug_is_found(cli, repo, URL)


@pytest.mark.parametrize("text", ['exclude = ["app.py"]\n', "not [toml\n"])
def test_anchor_submit_and_mcp_use_the_base_configuration(repo, text):
    repo.commit(BASE)
    make_change(repo, {"anvil.toml": text})
    findings = [FINDING | {"quote": "forbidden_call()"}]
    assert anvil.anchor("HEAD", repo=repo, findings=findings)[0].anchored
    assert anvil.submit("HEAD", repo=repo, findings=findings).findings[0].anchor.anchored
    exchange = AgentSession(repo.root, {})
    assert (
        exchange.list_domains()["domains"]
        and "forbidden_call()" in exchange.plan_review(target="HEAD")["prompt"]
    )


def test_a_plan_reads_the_settings_file_once(repo, monkeypatch):
    repo.commit(BASE)
    make_change(repo, {})
    opened_names, open_path = [], Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *a, **k: opened_names.append(path.name) or open_path(path, *a, **k)
    )
    anvil.plan("HEAD", repo=repo)
    assert opened_names.count("anvil.toml") == 1
