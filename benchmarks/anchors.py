"""Benchmarks anchors on real history, against git's line numbers.

`ANVIL_BENCH_REPOS` lists the repositories, separated as in `PATH`. The default is this repository.
"""

import os
import random
import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import anvil
from benchmarks.harness import Measurement

_QUOTES_PER_COMMIT = 40
_WORD = re.compile(r"[A-Za-z]\w{2,}")


def _run_git(repo: Path, *args: str) -> str:
    return subprocess.run(["git", "-C", repo, *args], capture_output=True).stdout.decode(errors="replace")


def _iter_changed_lines(
    repo: Path, commit: str, paths: set[str]
) -> Iterator[tuple[str, str, list[str], int, int]]:
    """Yield each changed line's path, side, file lines and number, and the last line number of its hunk."""
    for path in sorted(paths):
        patch = _run_git(repo, "diff", f"{commit}~", commit, "--", f":(literal){path}")
        for side, sign, other, revision in (("new", "+", "-", commit), ("old", "-", "+", f"{commit}~")):
            lines = _run_git(repo, "show", f"{revision}:{path}").split("\n")
            for hunk in patch.split("\n@@")[1:]:
                header, *body = hunk.removesuffix("\n").split("\n")
                first = int(re.findall(rf" [{sign}](\d+)", header)[0])
                marks = [line[0] for line in body if line[0] not in (other, "\\")]
                for number, mark in enumerate(marks, first):
                    if mark == sign and lines[number - 1].strip():
                        yield path, side, lines, number, first + len(marks) - 1


def _iter_quote_styles(lines: list[str], number: int, last: int) -> Iterator[tuple[str, str]]:
    """Yield (style, quote) for line `number`, in each quoting style that models use."""
    line = lines[number - 1]
    block = [text.strip() for text in lines[number - 1 : min(last, number + 5)] if text.strip()]
    words = line.split(" ")
    yield "verbatim", line
    if len(block) > 1:
        yield "re-indented, blank lines left out", "\n".join(f"\t{text}" for text in block)
    if (
        len(block) > 2
        and len(block[0]) > 12
        and _WORD.search(block[0])
        and not re.search(r"\.\.\.|…", block[0] + block[-1])
    ):
        yield "with ...", f"{block[0]}\n...\n{block[-1]}"
    inner = " ".join(words[words.index(line.split()[0]) + 1 : -1]) if line.split()[0] in words else ""
    if len(inner.replace(" ", "")) >= 12 and _WORD.search(inner):
        yield "mid-line", inner
    if _WORD.search(line):
        yield "altered", _WORD.sub(lambda word: f"{word[0]}Zq", line, count=1)


def count_anchor_outcomes(repo: Path, commit_count: int) -> Counter[tuple[str, bool, str]]:
    """Count quotes by (style, hinted, outcome), with `correct`, `ambiguous`, `refused` or `wrong`."""
    counts: Counter[tuple[str, bool, str]] = Counter()
    for commit in _run_git(
        repo, "rev-list", "--min-parents=1", "--max-parents=1", f"-{commit_count}", "HEAD"
    ).split():
        try:
            plan = anvil.plan(commit, repo=repo)
        except anvil.InputError:
            continue  # A partial clone may lack one of its files.
        # Skip files whose reviewed form differs from git's: masked, decoded or renamed.
        documents = plan.subject.documents.values()
        paths = {
            d.path for d in documents if not (d.old_path or d.path.endswith(".ipynb") or "[MASKED" in d.text)
        }
        changed = list(_iter_changed_lines(repo, commit, paths))
        cases = [
            (style, hinted, (path, side, number), {"path": path, "quote": quote, "side": side})
            for path, side, lines, number, last in random.Random(commit).sample(
                changed, min(len(changed), _QUOTES_PER_COMMIT)
            )
            for style, quote in _iter_quote_styles(lines, number, last)
            for hinted in (True, False)
        ]
        claims = [claim | {"line": expected[2] if hinted else None} for _, hinted, expected, claim in cases]
        for (style, hinted, expected, _), anchor in zip(
            cases, anvil.anchor(commit, repo=repo, findings=claims), strict=True
        ):
            if anchor.anchored:
                outcome = (
                    "correct"
                    if style != "altered" and (anchor.path, anchor.side, anchor.start) == expected
                    else "wrong"
                )
            else:
                outcome = "ambiguous" if anchor.ambiguous_in else "refused"
            counts[style, hinted, outcome] += 1
    return counts


def measure() -> Iterator[Measurement]:
    repositories = os.environ.get("ANVIL_BENCH_REPOS") or str(Path(__file__).resolve().parents[1])
    counts = sum(
        (count_anchor_outcomes(Path(repo), 150) for repo in repositories.split(os.pathsep)), Counter()
    )
    for style, hinted in sorted({key[:2] for key in counts}):
        counts_by_outcome = {
            outcome: counts[style, hinted, outcome]
            for outcome in ("correct", "ambiguous", "refused", "wrong")
        }
        label = f"{style}, {'true hint' if hinted else 'no hint'}"
        detail = ", ".join(f"{count:,} {outcome}" for outcome, count in counts_by_outcome.items() if count)
        if hinted and style != "altered":
            yield Measurement(
                f"{label}: on its line",
                100 * counts_by_outcome["correct"] / sum(counts_by_outcome.values()),
                "%",
                at_least=100,
                detail=detail,
            )
        else:
            yield Measurement(
                f"{label}: on a wrong line", counts_by_outcome["wrong"], "quotes", at_most=0, detail=detail
            )
