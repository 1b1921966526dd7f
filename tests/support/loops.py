"""A small project with real tests, and a scripted model for every role of a loop."""

import re
import shlex
import sys
from dataclasses import dataclass, field

import anvil
from tests.support.model_server import build_verdicts

MODEL = "openai-chat:scripted"
VERIFY_COMMAND = f"{shlex.quote(sys.executable)} -S -m unittest -q"

CALC_SOURCE = """def double(value):
    return value * 2


def total(values):
    result = 0
    for value in values[1:]:
        result += value
    return result
"""
TEST_SOURCE = """import unittest

import calc


class Test(unittest.TestCase):
    def test_double(self):
        self.assertEqual(calc.double(4), 8)
"""


@dataclass
class Bug:
    """A finding that the model reports while it sees `quote`, and the replacements that it tries in order."""

    quote: str
    fixes: list = field(default_factory=list)
    message: str = "The sum skips its first value."
    path: str = "calc.py"
    severity: str = "high"
    extra: dict = field(default_factory=dict)

    @property
    def finding(self):
        return {
            "path": self.path,
            "quote": self.quote,
            "severity": self.severity,
            "message": self.message,
            **self.extra,
        }


def make_sum_bug(*fixes, **changes):
    return Bug("for value in values[1:]:", list(fixes or ["for value in values:"]), **changes)


def get_role(request):
    """Return the loop role that a model request is for."""
    role_markers = {
        "MODE=AUTHOR": "author",
        "MODE=VERDICT": "reproduce",
        "You are the advisor": "advise",
        "You challenge": "challenge",
        "made on a pull request": "recall",
        "Vote PASS": "vote",
        '"edits"': "fix",
        '{"verdicts"': "verify",
    }
    return next((name for marker, name in role_markers.items() if marker in request.system), "review")


class ScriptedModel:
    """Replies with findings, verdicts or edits. A keyword argument overrides the reply for that role."""

    def __init__(self, *bugs, **scripts):
        self.bugs, self.scripts = bugs, scripts

    def __call__(self, request):
        if script := self.scripts.get(get_role(request)):
            return script(request) if callable(script) else script
        return self.get_default_reply(request)

    def get_default_reply(self, request):
        if request.is_verifier:
            return build_verdicts(request)
        if get_role(request) == "fix":
            return {"subject": "fix(calc): count every value", "edits": self._build_edits(request)}
        visible_bugs = [
            bug for bug in self.bugs if re.search(rf"(?m)^\d+ [+ ].*{re.escape(bug.quote)}", request.user)
        ]
        return {"findings": [bug.finding for bug in visible_bugs]}

    def _build_edits(self, request):
        edits = []
        for bug in self.bugs:
            text = request.user.partition(f"## {bug.path}\n")[2].partition("\nYour edits are in place")[0]
            steps = list(zip([bug.quote, *bug.fixes], bug.fixes, strict=False))
            if bug.message in request.user and (
                step := next((s for s in reversed(steps) if s[0] in text), None)
            ):
                edits.append({"path": bug.path, "quote": step[0], "replacement": step[1]})
        return edits


def format_advisor_reply(decision, direction="Change the loop's bounds.", excluded=""):
    text = f"{decision}\n**Verification**: It holds.\n**Root cause**: A wrong fix.\n"
    text += f"**Next direction**: {direction}"
    return text + (f"\n**Excluded**: {excluded}" if excluded else "")


def create_project(repo, files=None):
    """Commit a tested module on `main`, then check out a branch that adds a bug that no test covers."""
    repo.commit(
        {
            "calc.py": CALC_SOURCE.partition("\n\n\n")[0] + "\n",
            "test_calc.py": TEST_SOURCE,
            "notes.txt": "one\n",
            "todo.txt": "a\n",
        }
    )
    repo.git("checkout", "-q", "-b", "feature")
    repo.commit({"calc.py": CALC_SOURCE, **(files or {})})
    return repo


def run_read_only_loop(repo, args="", **options):
    """Run a read-only loop with one scripted reviewer."""
    return anvil.loop(args, repo=repo, **{"model": MODEL, "agents": 1} | options)


def run_fix_loop(repo, args="", **options):
    """Run a loop with one scripted reviewer and the command line's defaults, which fix and commit."""
    return run_read_only_loop(repo, args, **{"verify_cmd": VERIFY_COMMAND, "preset": "engine"} | options)


def get_commit_subjects(repo):
    """Return the subjects of the commits that a loop added, oldest first."""
    return repo.git("log", "--reverse", "--format=%s", "main..HEAD").splitlines()[1:]


def make_dirty(repo):
    """Create staged, unstaged, deleted, untracked and intent-to-add changes."""
    repo.write({"notes.txt": "one\nstaged\n", "new.txt": "added\n"})
    repo.git("add", "notes.txt", "new.txt")
    repo.write(
        {
            "notes.txt": "one\nstaged\nunstaged\r\n",
            "todo.txt": None,
            "scratch/data.bin": b"\0\xff",
            "later.py": "x = 1\n",
        }
    )
    repo.git("add", "-N", "later.py")


def read_uncommitted_work(repo):
    """Return the status, the staged diff and the content of every uncommitted file."""
    status = repo.git("--no-optional-locks", "status", "--porcelain", "-uall")
    paths = [repo.root / line[3:] for line in status.splitlines()]
    return (
        status,
        repo.git("diff-index", "--cached", "-p", "HEAD"),
        [p.read_bytes() for p in paths if p.exists()],
    )


def read_all_files(repo):
    """Return the content of every file outside .anvil, including those in .git."""
    files = (p for p in repo.root.rglob("*") if p.is_file() and ".anvil" not in p.parts)
    return {path: path.read_bytes() for path in files}
