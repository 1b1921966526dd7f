"""Anchors on the git history of this repository."""

from pathlib import Path

import pytest

from benchmarks.anchors import count_anchor_outcomes

ROOT = Path(__file__).resolve().parents[2]


def test_quotes_from_real_commits_anchor_at_git_line_numbers():
    counts = count_anchor_outcomes(ROOT, commit_count=8) if (ROOT / ".git").exists() else {}
    if not counts:
        pytest.skip("this checkout has no git history")
    assert {key for key in counts if key[2] == "wrong"} == set()
    assert {outcome for style, hinted, outcome in counts if hinted and style != "altered"} == {"correct"}
    assert {outcome for style, _, outcome in counts if style == "altered"} <= {"refused"}
