"""The code-review pack: reviews each hunk of a unified diff, with read access to the repository."""

import re
from collections.abc import Iterator

from anvil.engine.gate import Globs
from anvil.engine.masking import MASK_PATTERN, contains_mask
from anvil.engine.records import Remark
from anvil.packs import READ, SEARCH, Pack, Subject
from anvil.packs.diffs import DIFF_FORMAT, DiffInput, list_hunks
from anvil.packs.lines import anchor_in_diff

# Secrets are already masked here, so the patterns match the text around the mask. Passwords and `api_key=`
# arguments are often placeholders, and a browser SDK's `apiKey` is public, so a model judges those.
_TOKEN = re.compile(
    r"""(?:API_KEY|(?i:access_key(?:_id)?|client_secret|_token))["']? ?[:=] ?"""
    rf"""["']{MASK_PATTERN.pattern}["']"""
)
_KEY_BLOCK = re.compile(rf"""PRIVATE KEY-----(?:\\n|["'+\s])*{MASK_PATTERN.pattern}""")
_TEST_AND_EXAMPLE_PATHS = (
    "*test*",
    "*spec*",
    "*fixture*",
    "*mock*",
    "*example*",
    "*sample*",
    "doc*/",
    "*.md",
    "*.rst",
)


def find_committed_secrets(subject: Subject) -> Iterator[Remark]:
    """Yield a finding for each key or token on an added line, except in tests, examples and docs."""
    for path, document in subject.documents.items():
        if not contains_mask(document.text) or Globs.compile_cached(_TEST_AND_EXAMPLE_PATHS).matches_path(
            path.lower()
        ):
            continue
        added_rows = [row for row in document.rows if row.mark == "+"]
        for row, next_row in zip(added_rows, [*added_rows[1:], None], strict=False):
            starts_private_key = "BEGIN" in row.text and _KEY_BLOCK.search(
                f"{row.text}\n{next_row.text if next_row else ''}"
            )
            if starts_private_key or _TOKEN.search(row.text):
                yield Remark(
                    path=path,
                    quote=row.text,
                    line=row.new,
                    severity="critical",
                    message="A key or token is written into the source. Revoke it, and load it at run time.",
                    rule="exposed-secrets",
                )


pack = Pack(
    id="code-review",
    title="Code review",
    orientation="precision-first",
    format=DIFF_FORMAT,
    input=DiffInput,
    convention="changes/diff.json",
    source=list_hunks,
    anchorer=anchor_in_diff,
    tools=[READ, SEARCH],
    checks=find_committed_secrets,
    relocates=True,
)
