"""No exit status, approval or output passes a change of which a file was not read."""

import json

import pytest

import anvil
from anvil.filesystem import get_bundled_directory
from tests.support.github_server import URL
from tests.support.model_server import ErrorReply, make_reviewer_script
from tests.support.publishing import CHARGE, create_feature_branch, render_markdown, validate_sarif_run
from tests.support.pull_loops import MODEL, run_pr_loop
from tests.support.repos import build_new_files_diff

NUL_BYTES = b"\x7fELF\0\0\0\x01\xff\0\x02\0\0\0\0"
UNREAD_CASES = [
    ("tools/install.sh", NUL_BYTES, "binary"),
    ("dist/index.js", "steal()\n", "default-path"),
    ("uv.lock", "version = 2\n", "default-path"),
    ("prod.tfvars", "public = true\n", "secret"),
    ("stock.py", None, "deleted"),
    ("table.py", "x = 1\n" * 400, "too-large"),
]


def list_unread(run):
    return [(file.path, file.reason) for file in run.unread]


@pytest.fixture
def review_command(cli, repo, server):
    """Run `anvil review` on the last commit, with a model that finds nothing."""
    create_feature_branch(repo).commit({"anvil.toml": "max_bytes = 2000\n"})
    server.script = make_reviewer_script()
    return lambda *flags: cli("review", "HEAD", "--repo", repo, "--model", MODEL, *flags)


@pytest.mark.parametrize(("path", "content", "reason"), UNREAD_CASES, ids=[case[0] for case in UNREAD_CASES])
def test_fail_on_exits_3_until_the_user_accepts_the_file(review_command, repo, path, content, reason):
    repo.commit({"README.md": "Hello.\n", path: content})
    result = review_command("--fail-on", "high")
    assert result.status == 3
    assert f"Not read ({reason}): {path}" in result.err and f"--allow-unread {reason}" in result.err
    assert review_command().status == 0
    assert review_command("--fail-on", "high", "--allow-unread", "submodule").status == 3
    assert review_command("--fail-on", "high", "--allow-unread", reason).status == 0
    assert review_command("--fail-on", "high", "--exclude", path).status == 0


@pytest.mark.parametrize(("path", "content", "reason"), UNREAD_CASES, ids=[case[0] for case in UNREAD_CASES])
def test_an_unread_file_withholds_approval(github_server, script, path, content, reason):
    github_server.head = github_server.repo.commit({path: content})
    assert run_pr_loop(post=True, max_bytes=2000).posted.event == "COMMENT"
    text = render_markdown(github_server.posted[0]["body"]).get_text()
    assert f"Not read ({reason}): {path}" in text and "No issues were found" not in text
    assert run_pr_loop(post=True, max_bytes=2000, allow_unread=reason).posted.event == "APPROVE"
    assert f"permits ({reason}): {path}" in render_markdown(github_server.posted[1]["body"]).get_text()


def test_every_output_format_lists_the_unread_files(review_command, repo):
    repo.commit({"README.md": "Hello.\n", "logo.png": NUL_BYTES, "stock.py": None})
    outputs = [
        review_command("--format", name).out for name in ("text", "json", "markdown", "sarif", "github")
    ]
    run = anvil.load_run(json.loads(outputs[1])["id"], repo=repo)
    assert list_unread(run) == [("logo.png", "binary"), ("stock.py", "deleted")]
    assert json.loads(outputs[1])["unread"] == [file.model_dump() for file in run.unread]
    for output in (*outputs, run._repr_html_(), repr(run)):
        assert "2 files were not read" in output and "logo.png" in output and "stock.py" in output
        assert "No issues" not in output


def test_finding_at_the_fail_on_severity_still_exits_1(cli, repo, server):
    create_feature_branch(repo).commit({"logo.png": NUL_BYTES})
    server.script = make_reviewer_script(CHARGE)
    command = ("review", "main...HEAD", "--repo", repo, "--model", MODEL, "--fail-on")
    assert [cli(*command, level).status for level in ("high", "critical")] == [1, 3]


def test_submit_and_loop_exit_3(github_server, script, cli, tmp_path):
    github_server.head = github_server.repo.commit({"vendor/lib.go": "package lib\n"})
    (findings := tmp_path / "findings.json").write_text('{"findings": []}')
    for command in (
        ("submit", URL, "--findings", findings),
        ("loop", URL, "--preset", "pr", "--model", MODEL),
    ):
        result = cli(*command, "--fail-on", "high")
        assert result.status == 3 and "vendor/lib.go" in result.err
        assert cli(*command, "--fail-on", "high", "--allow-unread", "default-path").status == 0


def test_files_outside_explicit_extensions_are_not_unread(repo):
    create_feature_branch(repo).commit(
        {"logo.png": NUL_BYTES, "blob.py": NUL_BYTES, "a.md": "Hi.\n", ".env": "A=1\n"}
    )
    assert list_unread(anvil.review("HEAD", repo=repo, extensions="py")) == [("blob.py", "binary")]
    run = anvil.review("HEAD", repo=repo, extensions="py", include="*.png")
    assert [file.path for file in run.unread] == ["blob.py", "logo.png"]


def test_failed_and_skipped_files_are_unread_and_cannot_be_allowed(repo, server):
    server.script = lambda request: ErrorReply(400)
    run = anvil.review("HEAD", repo=create_feature_branch(repo), model=MODEL, max_candidates=1)
    assert list_unread(run) == [("cart.py", "failed"), ("pay.py", "skipped")]
    with pytest.raises(anvil.InputError, match="allow_unread"):
        anvil.review("HEAD", repo=repo, allow_unread="failed")


def test_modes_links_and_renames_are_read_and_a_submodule_is_not(repo, server):
    server.script = make_reviewer_script()
    create_feature_branch(repo).git("mv", "stock.py", "inventory.py")
    (repo.root / "pay.py").chmod(0o755)
    (repo.root / "link").symlink_to("cart.py")
    repo.commit({})
    assert anvil.review("HEAD", repo=repo, model=MODEL).unread == ()
    assert all(text in server.requests[0].user for text in ("from stock.py", "100755", "+cart.py"))
    for digit in "12":
        repo.git("update-index", "--add", "--cacheinfo", f"160000,{digit * 40},library")
        repo.git("commit", "-qm", "Update the submodule")
        assert list_unread(anvil.review("HEAD", repo=repo)) == [("library", "submodule")]


def test_a_rename_into_an_excluded_path_is_an_unread_deletion(repo):
    create_feature_branch(repo).git("mv", "stock.py", "stock.txt")
    repo.commit({})
    assert list_unread(anvil.review("HEAD", repo=repo, exclude="*.txt")) == [("stock.py", "deleted")]
    assert anvil.review("HEAD", repo=repo, exclude="stock.*").unread == ()


def test_candidates_excluded_by_a_document_pack_are_not_unread(tmp_path):
    document = json.loads(
        (get_bundled_directory("fixtures") / "user-feedback" / "happy-path.json").read_text()
    )
    payload = document["input"]["payload"]
    next(value for value in payload.values() if isinstance(value, list))[0]["discarded"] = True
    (path := tmp_path / "feedback.json").write_text(json.dumps(payload))
    run = anvil.review(input=path, domain="user-feedback")
    assert "deleted" in {candidate.reason for candidate in run.candidates} and run.unread == ()
    run = anvil.review(input=path, domain="user-feedback", max_bytes=1)
    assert {file.reason for file in run.unread} == {"too-large"}


def test_an_empty_change_passes_fail_on_only_as_an_exact_target(cli, repo, tmp_path):
    create_feature_branch(repo).commit({})
    (patch := tmp_path / "empty.diff").write_text("")
    for arguments in (["HEAD...HEAD"], ["feature..HEAD"], ["--input", patch]):
        result = cli("review", *arguments, "--repo", repo, "--fail-on", "low")
        assert result.status == 2 and "is empty" in result.err
    for target in ("staged", "HEAD"):
        assert cli("review", target, "--repo", repo, "--fail-on", "low").status == 0


@pytest.mark.parametrize("line", ["total = 0", 'API_KEY = "q8Zr4LmX2vTn7KpW9cYd"'])
def test_every_headline_states_that_only_checks_ran(cli, tmp_path, line):
    (patch := tmp_path / "change.diff").write_text(build_new_files_diff({"app.py": line}))

    def review_in_format(output_format):
        return cli("review", "--input", patch, "--format", output_format)

    headlines = [
        review_in_format("text").out.splitlines()[-2],
        review_in_format("json").json["headline"],
        review_in_format("markdown").out.splitlines()[0],
        review_in_format("github").json["body"].splitlines()[0],
        validate_sarif_run(review_in_format("sarif").json)["properties"]["headline"],
        anvil.review(input=patch)._repr_html_().partition('class="conclusion')[2].partition("</p>")[0],
    ]
    assert all("Only deterministic checks ran" in text and "No issues" not in text for text in headlines)


def test_loop_text_and_html_report_unread_files_and_the_missing_model(github_server, cli):
    github_server.head = github_server.repo.commit({"logo.png": NUL_BYTES})
    text = cli("loop", URL, "--preset", "pr", "--model", "checks").out
    for output in (text, anvil.loop(URL, preset="pr", model="checks")._repr_html_()):
        assert "Only deterministic checks ran" in output and "1 file was not read: logo.png" in output
