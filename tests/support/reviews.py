"""A scripted review with an excluded candidate, and merged, dropped, deferred and unanchored findings."""

import anvil
from tests.support.repos import build_new_files_diff

MODEL = "openai-chat:scripted"
MARKUP = '<img src=x onerror="window.hit=1"> </script> $a$ [bold]b[/bold] \x1b[2J'
DIFF = build_new_files_diff(
    {
        "pay.py": "def pay(total, count):\n    share = total / count\n    log(share)\n    retry(share)\n"
        f"    note = '{MARKUP}'\n    return share\n",
        "package-lock.json": "{}\n",
    }
)


def make_finding(quote, message, severity="high", **fields):
    return {"path": "pay.py", "quote": quote, "severity": severity, "message": message, **fields}


FINDINGS = [
    make_finding("share = total / count", "Divides by zero when count is 0.", fix="Guard it.", line=40),
    make_finding("share = total / count", "Divides by zero when count is 0."),
    make_finding("log(share)", "REFUTE: logs too much.", "low"),
    make_finding("retry(share)", "DOUBT: retries for ever.", "medium"),
    make_finding("return share", f"Returns a float. {MARKUP}", "nit"),
    make_finding("share = total // count", "Rounds down."),
]


def build_scripted_reply(request, findings=FINDINGS):
    if not request.is_verifier:
        return {"findings": findings}
    parts = request.user.split("Finding ")[1:]
    verdicts = ["refuted" if "REFUTE" in p else "unclear" if "DOUBT" in p else "confirmed" for p in parts]
    return {
        "verdicts": [{"finding": n, "verdict": w, "reason": "Traced."} for n, w in enumerate(verdicts, 1)]
    }


def run_scripted_review(server, **settings):
    server.script = build_scripted_reply
    return anvil.review(input=DIFF, model=MODEL, **settings)


def list_planned_paths(*target, **options):
    return sorted({candidate.path for candidate in anvil.plan(*target, **options).candidates})
