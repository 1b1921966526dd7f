"""A scripted model for loops on a pull request, and functions that run them."""

import json
import re
from pathlib import Path

import anvil
from tests.support.github_server import URL
from tests.support.model_server import build_verdicts
from tests.support.publishing import CHARGE

MODEL = "openai-chat:m"
MEDIUM = {**CHARGE, "severity": "medium", "fix": "Call `save` first."}
REWRITTEN_MESSAGE = "The order is saved after the card is charged."


class LoopModelScript:
    """Replies for every loop role. The defaults confirm each finding, rewrite nothing and pass each audit."""

    def __init__(self):
        self.findings, self.history_verdict, self.adversary = [], {}, "confirmed"
        self.edits = [
            {"path": "pay.py", "quote": CHARGE["quote"], "replacement": "save(order)\ncharge(card)"}
        ]
        self.rewrite = lambda row: row
        self.audit = lambda row: "pass"
        self.inputs_by_role = {"review": [], "rewrite": [], "audit": []}

    def __call__(self, request):
        role = next((name for name in ("rows", "audits", "edits") if f'"{name}": [' in request.system), None)
        if role in ("rows", "audits"):
            rows = json.loads(request.user.partition("\n")[2].rpartition("\n")[0])
            self.inputs_by_role["rewrite" if role == "rows" else "audit"].append(rows)
            if role == "audits":
                return {
                    role: [
                        {"id": r["id"], "verdict": self.audit(r), "reason": "A fact is gone."} for r in rows
                    ]
                }
            return {role: [{k: self.rewrite(r)[k] for k in ("id", "issue", "fix")} for r in rows]}
        if role == "edits":
            return {"subject": "fix(pay): save before charging", "edits": self.edits}
        if "on a pull request earlier" in request.system:
            return build_verdicts(request, **self.history_verdict)
        if "You challenge" in request.system:
            return (
                self.adversary(request)
                if callable(self.adversary)
                else build_verdicts(request, self.adversary)
            )
        if request.is_verifier:
            return build_verdicts(request)
        self.inputs_by_role["review"].append(request.user)
        prompt_text = re.sub(r"(?m)^\d+ [-+ ]", "", request.user)
        return {"findings": [finding for finding in self.findings if finding["quote"] in prompt_text]}


def run_pr_loop(args="", **options):
    return anvil.loop(f"{URL}, 1 agent, {args}", preset="pr", model=MODEL, **options)


def read_sidecar_file(name):
    return json.loads(Path(f".anvil/report.md.{name}.json").read_text())


def push_and_rerun_loop(github_server, args="", **options):
    github_server.head = github_server.repo.commit({"notes.txt": github_server.head})
    return run_pr_loop(args, post=True, **options)
