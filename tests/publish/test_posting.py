import pytest

import anvil
from anvil.publish.history import build_feedback_history, compute_next_run_ordinal
from anvil.sources.github import locate_pull_request
from anvil.sources.github_pull_requests import create_client
from anvil.sources.github_threads import read_conversation
from tests.support.github_server import (
    AUTHOR,
    DROP_RESPONSE,
    REVIEWER,
    URL,
    Response,
    make_error_response,
    make_primary_rate_limit,
    make_secondary_rate_limit,
)
from tests.support.model_server import make_reviewer_script
from tests.support.publishing import AFTER, CHARGE, DELETED, NAMING, find_section, get_table_cells
from tests.support.repos import build_new_files_diff

POST = "POST /repos/acme/shop/pulls/7/reviews"


def submit_findings(*findings, target=URL, **options):
    return anvil.submit(target, findings=list(findings), orientation="recall-first", **options)


def push_commit(github_server, files=None):
    github_server.head = github_server.repo.commit(files or {"notes.txt": github_server.head})


def get_comment_lines(payload):
    return [comment["line"] for comment in payload["comments"]]


def fetch_conversation():
    locator = locate_pull_request(URL)
    return read_conversation(create_client(locator.project), locator)


def test_review_is_posted_once_and_only_with_the_post_flag(github_server, cli, server):
    server.script = make_reviewer_script(CHARGE, DELETED, NAMING)
    command = ("review", URL, "--model", "openai-chat:m", "--format", "github")
    printed = cli(*command).json
    assert not any(line.startswith("POST") for line, _ in github_server.requests)
    result = cli(*command, "--post")
    assert github_server.posted == [printed] == [result.json] and get_comment_lines(printed) == [6, 30]
    assert result.status == 0 and "Posted COMMENT with 2 inline comments" in result.err
    assert "Already posted" in cli(*command, "--post").err and len(github_server.posted) == 1


def test_invalid_post_is_rejected_before_any_model_request(github_server, repo, cli, server, monkeypatch):
    assert cli("review", "HEAD", "--repo", repo, "--model", "openai-chat:m", "--post").status == 2
    monkeypatch.delenv("GH_TOKEN")
    assert "needs a token" in cli("review", URL, "--model", "openai-chat:m", "--post").err
    assert server.requests == []


def test_a_comment_outside_githubs_diff_moves_to_the_summary_and_the_rest_post(github_server, repo):
    wide = submit_findings(
        CHARGE,
        {**CHARGE, "quote": "step_20()", "message": "Far from any hunk."},
        target=None,
        input=build_new_files_diff({"pay.py": AFTER}),
    ).model_copy(update={"commit": github_server.head})
    with pytest.raises(anvil.AnvilError, match="422"):
        create_client(locate_pull_request(URL).project).post_json(POST.split()[1], anvil.to_github(wide))
    assert anvil.post(wide, URL).comments == 1
    assert get_comment_lines(github_server.posted[0]) == [6]
    assert [row[1] for row in get_table_cells(github_server.posted[0]["body"])] == ["pay.py:5-6", "pay.py:21"]


def test_file_without_a_github_patch_gets_no_comment_and_the_rest_post(github_server):
    push_commit(github_server, {"big.py": "risky()\n" + "filler()\n" * 200})
    github_server.max_patch = 1000
    anvil.post(submit_findings(CHARGE, {**CHARGE, "path": "big.py", "quote": "risky()"}))
    assert (
        get_comment_lines(github_server.posted[0]) == [6]
        and len(get_table_cells(github_server.posted[0]["body"])) == 2
    )


def test_unexplained_422_drops_only_the_rejected_comment(github_server):
    github_server.rejected_paths = {"cart.py"}
    run = submit_findings(CHARGE, DELETED, {**NAMING, "severity": "critical"})
    posted = anvil.post(run)
    assert posted.comments == 2 and "refused 1 inline comment" in str(posted)
    assert [thread["line"] for thread in github_server.threads] == [6, 30] and len(
        get_table_cells(github_server.posted[0]["body"])
    ) == 3
    assert anvil.post(run).event is None and len(github_server.threads) == 2


@pytest.mark.parametrize(("finding_count", "max_comments"), [(100, 80), (130, 80), (60, 20)])
def test_many_findings_post_with_the_most_severe_inline(github_server, finding_count, max_comments):
    github_server.max_comments = max_comments
    code = [f"r{n} = {n} / d{n}" for n in range(finding_count)]
    push_commit(github_server, {"calc.py": "\n".join(code) + "\n"})
    findings = [
        {"path": "calc.py", "quote": line, "severity": "medium", "message": f"d{n} may be zero."}
        for n, line in enumerate(code)
    ]
    findings[-1]["severity"] = "critical"
    assert anvil.post(submit_findings(*findings)).comments == len(github_server.threads) == 50
    assert (
        github_server.threads[0]["line"]
        == finding_count
        == len(get_table_cells(github_server.posted[0]["body"]))
    )


def test_dropped_response_does_not_duplicate_the_review(github_server):
    github_server.inject_responses(POST, DROP_RESPONSE)
    posted = anvil.post(submit_findings(CHARGE))
    assert posted.url == github_server.reviews[0]["url"]
    assert anvil.post(submit_findings(CHARGE)).event is None
    assert (len(github_server.posted), len(github_server.threads)) == (1, 1)


def test_post_with_unknown_outcome_is_not_retried_automatically(github_server):
    github_server.inject_responses(POST, make_error_response(502, "Bad gateway"))
    with pytest.raises(anvil.AnvilError, match="will not be posted twice"):
        anvil.post(submit_findings(CHARGE))
    assert sum(POST in line for line, _ in github_server.requests) == 1
    assert anvil.post(submit_findings(CHARGE)).comments == 1


def test_post_retries_after_primary_and_secondary_rate_limits(github_server):
    github_server.inject_responses(POST, make_primary_rate_limit(), make_secondary_rate_limit())
    limited = {"errors": [{"type": "RATE_LIMITED", "message": "API rate limit exceeded"}]}
    github_server.inject_responses("reviewThreads", Response(200, limited, make_primary_rate_limit().headers))
    anvil.post(submit_findings(CHARGE))
    assert len(github_server.posted) == 1


@pytest.mark.parametrize("part", ["reviewThreads(", " reviews(", "    comments(", '"cursor":"100"'])
def test_failing_to_read_any_of_the_history_posts_nothing(github_server, part):
    github_server.comments += [github_server.make_comment("Thanks.") for _ in range(101)]
    github_server.inject_responses(part, *[make_error_response(502, "Bad gateway")] * 2)
    with pytest.raises(anvil.AnvilError, match="502"):
        anvil.post(submit_findings(CHARGE))
    assert not any(POST in line for line, _ in github_server.requests)


def test_moved_head_is_reported_and_comments_stay_on_the_reviewed_commit(github_server):
    run = submit_findings(CHARGE)
    push_commit(github_server)
    assert "is now at" in str(anvil.post(run))
    assert github_server.posted[0]["commit_id"] == run.commit != github_server.head and get_comment_lines(
        github_server.posted[0]
    ) == [6]


def test_after_a_force_push_the_summary_still_posts(github_server, repo):
    run = submit_findings(CHARGE)
    repo.git("checkout", "-q", "-b", "redone", "main")
    push_commit(github_server, {"pay.py": "rewritten()\n"})
    anvil.post(run)
    assert (
        "commit_id" not in github_server.posted[0]
        and len(get_table_cells(github_server.posted[0]["body"])) == 1
    )


def test_no_thread_is_opened_twice_even_beyond_the_first_page(github_server):
    for number in range(120):
        github_server.open_thread("cart.py", 1, f"Remark {number}.", author="p7")
    anvil.post(submit_findings(CHARGE))
    push_commit(github_server)
    anvil.post(
        submit_findings({**CHARGE, "message": "The order is saved only after charging the card."}, DELETED)
    )
    assert (
        get_comment_lines(github_server.posted[1]) == [30]
        and len(get_table_cells(github_server.posted[1]["body"])) == 2
    )
    assert "still-open" in find_section(github_server.posted[1]["body"], "Earlier feedback").text
    assert len(build_feedback_history(fetch_conversation(), AUTHOR)) == 122


@pytest.mark.parametrize(
    ("by", "status", "rows"), [(AUTHOR, "author-resolved", 0), ("p7", "resolved-but-still-present", 1)]
)
def test_a_resolved_thread_is_not_reopened(github_server, by, status, rows):
    anvil.post(submit_findings(CHARGE))
    github_server.resolve_thread(github_server.threads[0], by)
    push_commit(github_server)
    anvil.post(submit_findings(CHARGE))
    assert (
        get_comment_lines(github_server.posted[1]) == []
        and len(get_table_cells(github_server.posted[1]["body"])) == rows
    )
    assert status in find_section(github_server.posted[1]["body"], "Earlier feedback").text


def test_resolved_thread_does_not_suppress_the_same_defect_at_another_location(github_server):
    anvil.post(submit_findings(CHARGE))
    github_server.resolve_thread(github_server.threads[0], AUTHOR)
    push_commit(github_server, {"pay.py": AFTER + "charge(voucher)\n"})
    anvil.post(submit_findings(CHARGE, {**CHARGE, "quote": "charge(voucher)"}))
    assert get_comment_lines(github_server.posted[1]) == [41]


def test_app_login_matches_with_and_without_the_bot_suffix(github_server):
    github_server.author = f"{AUTHOR}[bot]"
    anvil.post(submit_findings(CHARGE))
    github_server.resolve_thread(github_server.threads[0], AUTHOR)
    push_commit(github_server)
    anvil.post(submit_findings(CHARGE))
    assert "author-resolved" in find_section(github_server.posted[1]["body"], "Earlier feedback").text


def test_a_deleted_line_of_another_base_gets_no_comment_on_other_code(github_server):
    push_commit(github_server, {"pay.py": AFTER.replace("step_3()\n", "").replace("charge(card)\n", "")})
    run = submit_findings({**DELETED, "quote": "charge(card)"}, target="HEAD", repo=github_server.repo)
    assert run.kept[0].anchor.location == "pay.py:5 (old)" and get_comment_lines(anvil.to_github(run)) == [5]
    assert anvil.post(run, URL).comments == 0 and len(get_table_cells(github_server.posted[0]["body"])) == 1


def test_marker_written_by_another_account_is_ignored(github_server):
    run = submit_findings(CHARGE)
    forged = anvil.to_github(run)
    github_server.reviews.append(github_server.make_comment(forged["body"], "p7"))
    github_server.open_thread("cart.py", 1, forged["comments"][0]["body"], author="p7")
    assert not any(prior.ours for prior in build_feedback_history(fetch_conversation(), AUTHOR))
    assert compute_next_run_ordinal(fetch_conversation()) == 1
    assert anvil.post(run).comments == 1


def test_feedback_history_has_each_status_and_every_author_reply(github_server):
    anvil.post(submit_findings(CHARGE, NAMING, {**DELETED, "quote": "absent()"}))
    anvil_thread = github_server.threads[0]
    anvil_thread["isOutdated"] = True
    anvil_thread["comments"] += [github_server.make_comment("Noise.", "p7") for _ in range(100)] + [
        github_server.make_comment("It is retried.")
    ]
    github_server.open_thread("cart.py", 1, "A draft.")["comments"][0]["state"] = "PENDING"
    github_server.reviews += [
        github_server.make_comment("A draft.", REVIEWER, "PENDING"),
        github_server.make_comment("Split this.", "p7", "DISMISSED"),
    ]
    priors = {prior.text: prior for prior in build_feedback_history(fetch_conversation(), AUTHOR)}
    assert {text: prior.status for text, prior in priors.items()} == {
        CHARGE["message"]: "open",
        NAMING["message"]: "reported",
        DELETED["message"]: "deferred",
        "Split this.": "review-dismissed",
    }
    thread = priors[CHARGE["message"]]
    assert (thread.ours, thread.outdated, thread.severity, len(thread.urls)) == (True, True, "high", 2)
    assert thread.replies == ("It is retried.",)
    assert compute_next_run_ordinal(fetch_conversation()) == 2
