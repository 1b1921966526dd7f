"""Parsing unified diffs from git, `diff -u` and `format-patch` mail."""

import codecs
import json
import re
from dataclasses import dataclass, field
from itertools import takewhile

from anvil.engine.documents import Passage
from anvil.engine.errors import InputError

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@ ?(.*)")
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_BINARY = re.compile(r"Binary files (.+) and (.+) differ")
_SUBMODULE = re.compile(r"Submodule (.+) ([0-9a-f]{7,}\.{2,3}[0-9a-f]{7,}).*")
_ONLY_IN = re.compile(r"Only in (.+?): (.+)")
_BINARY_PATCH_LINE = re.compile(r"[A-Za-z](?:\S{5})+")
_CHANGE_NOTICE = re.compile(r"# ((?:encoding|line endings) changed from [\w -]{1,64})")
_PREFIX = re.compile(r"^[abciwo12]/")
_NULL_PATH = "/dev/null"


@dataclass(slots=True)
class Hunk:
    passage: Passage
    heading: str
    """The name of the enclosing function, from the `@@` line."""
    line_indexes: range
    """The 0-based indexes of its lines in the diff, starting with the `@@` line."""


@dataclass(slots=True)
class FileDiff:
    path: str = ""
    old_path: str | None = None
    binary: bool = False
    deleted: bool = False
    added: bool = False
    changes: list[str] = field(default_factory=list)
    """Descriptions of the changes in the headers, such as `new file` or `renamed from x`."""
    hunks: list[Hunk] = field(default_factory=list)
    binary_patch_indexes: list[int] = field(default_factory=list)
    """The 0-based indexes of the diff's lines that contain its binary patch."""


def normalize_diff(text: str) -> str:
    """Remove a BOM, trailing carriage returns and ANSI colour codes from the diff `text`."""
    text = text.removeprefix("\ufeff")
    if re.search(r"(?m)^\x1b\[[\d;]*m(?:diff |--- )", text[:4096]):
        text = re.sub(r"\x1b\[[\d;]*m", "", text)
    return re.sub(r"\r+(?=\n|\Z)", "", text) if "\r" in text else text


def parse_diff(text: str) -> list[FileDiff]:
    """Parse a normalized diff. Blank `text` has no files; any other without a file raises `InputError`."""
    lines = text.split("\n")
    if len(lines) == 1 and "\r@@ " in text:
        raise InputError("its lines end in a lone CR. Save it with LF or CRLF.")
    if not lines[-1]:
        lines.pop()
    files: list[FileDiff] = []
    in_header = False
    index, hunk_end = 0, -1
    while index < len(lines):
        line = lines[index]
        if line.startswith("@@ ") and (header := _HUNK.match(line)):
            if not files:
                raise InputError(f"line {index + 1}: a hunk before any file. Add the `---` and `+++` lines.")
            files[-1].hunks.append(hunk := _parse_hunk(lines, index, header))
            index = hunk_end = hunk.line_indexes.stop
            in_header = False
            continue
        if line.startswith("diff --git "):
            files.append(_parse_git_header(line[11:]))
            in_header = True
        elif line.startswith(("diff --cc ", "diff --combined ")):
            raise InputError(
                f"line {index + 1}: a combined diff of a merge. Diff against one parent instead."
            )
        elif line.startswith("* Unmerged path "):
            raise InputError(f"{line[16:]} has a merge conflict. Resolve it, or review `uncommitted`.")
        elif _is_file_header_pair(lines, index, expected=in_header or index == hunk_end):
            if not in_header:
                files.append(FileDiff())
            if not (header := _HUNK.match("".join(lines[index + 2 : index + 3]))):
                raise _make_truncated_diff_error(index + 2)
            _apply_header_paths(files[-1], line[4:], lines[index + 1][4:], is_new_side_empty=header[4] == "0")
            index += 1
        elif (index == hunk_end and line.startswith("@@")) or (in_header and line.startswith("--- ")):
            raise _make_truncated_diff_error(index)
        elif not (in_header and _apply_extended_header(files[-1], line)):
            in_header = False
            if files and files[-1].binary and _BINARY_PATCH_LINE.fullmatch(line):
                files[-1].binary_patch_indexes.append(index)
            _apply_notice_line(files, line)
        index += 1
    if not files and text.strip():
        raise InputError("this is not a unified diff: no `diff --git` line, or `---` and `+++` pair.")
    for file in files:
        if not file.path:
            raise InputError("a `diff --git` line has an ambiguous path. Export the diff again.")
        file.binary = file.binary or any("\0" in "".join(hunk.passage.lines) for hunk in file.hunks)
    return files


def _make_truncated_diff_error(index: int) -> InputError:
    return InputError(f"line {index + 1}: `@@ -a,b +c,d @@` should follow. Export the diff again.")


def _is_file_header_pair(lines: list[str], index: int, *, expected: bool) -> bool:
    following = [*lines[index + 1 : index + 3], "", ""]
    pair = lines[index].startswith("--- ") and following[0].startswith("+++ ")
    return pair and (expected or following[1].startswith("@@"))


def _parse_hunk(lines: list[str], header_index: int, header: re.Match[str]) -> Hunk:
    old_remaining, new_remaining = int(header[2] or 1), int(header[4] or 1)
    marks, texts = [], []
    index = header_index + 1
    while (old_remaining > 0 or new_remaining > 0) and index < len(lines):
        line = lines[index]
        mark = line[:1] or " "  # Editors and mailers strip the space from a blank context line.
        if mark == "+":
            new_remaining -= 1
        elif mark == "-":
            old_remaining -= 1
        elif mark == " ":
            old_remaining -= 1
            new_remaining -= 1
        elif mark != "\\":
            break
        index += 1
        if mark != "\\":
            marks.append(mark)
            texts.append(line[1:])
    following = (
        lines[position]
        for position in range(index, len(lines))
        if not _CHANGE_NOTICE.fullmatch(lines[position])
    )
    after = next((line for line in following if not line.startswith(" ")), "")
    overruns = after.startswith(("+", "-")) and not after.startswith("--")
    trimmed = (
        index == len(lines) and old_remaining == new_remaining == 1 and marks
    )  # A final blank line was stripped.
    if overruns or ((old_remaining or new_remaining) and not trimmed):
        raise InputError(
            f"line {header_index + 1}: the hunk does not have the number of lines that its `@@` line states. "
            "The diff was truncated or edited; export it again."
        )
    start, old_start = (int(header[position]) + (header[position + 1] == "0") for position in (3, 1))
    if texts and max(start, old_start) == 1:
        texts[0] = texts[0].removeprefix("\ufeff")
    return Hunk(Passage(texts, start, old_start, "".join(marks)), header[5], range(header_index, index))


def format_git_header(old: str, new: str) -> str:
    """Return the `diff --git` line for the paths `old` and `new`."""
    return f"diff --git {quote_path('a/' + old)} {quote_path('b/' + new)}"


def format_change_notice(attribute: str, old: str, new: str) -> str:
    """Return the line, after a file's hunks, that states a change of `encoding` or `line endings`."""
    return f"# {attribute} changed from {old} to {new}"


def quote_path(path: str) -> str:
    return json.dumps(path, ensure_ascii=False)


def _unquote_path(name: str) -> str:
    if not re.fullmatch(_QUOTED, name):
        return name
    try:
        return codecs.decode(name[1:-1].encode(), "unicode_escape").encode("latin-1").decode(errors="replace")
    except UnicodeError:
        raise InputError(f"the path {name} is not quoted as git does it. Export the diff again.") from None


def _get_common_path_suffix(old: str, new: str) -> str:
    """Return the longest common suffix of the paths `old` and `new`, in whole components."""
    pairs = zip(reversed(old.split("/")), reversed(new.split("/")), strict=False)
    shared = [name for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    return "/".join(reversed(shared))


def _parse_git_header(names: str) -> FileDiff:
    """Parse the two paths of a `diff --git` line.

    Paths may contain spaces, so every split is tried. A later rename or `---` line resolves an ambiguous one.
    """
    if quoted := re.fullmatch(f"({_QUOTED}) ({_QUOTED})", names):
        pairs = [(_unquote_path(quoted[1]), _unquote_path(quoted[2]))]
    else:
        pairs = [(names[: space.start()], names[space.end() :]) for space in re.finditer(" ", names)]
    path_matches = [(tail, old, new) for old, new in pairs if (tail := _get_common_path_suffix(old, new))]
    path, old, new = max(path_matches, key=lambda entry: len(entry[0]), default=("", "", ""))
    unprefixed = _PREFIX.sub("", new)
    if path != new and path != unprefixed != new:  # `git diff --no-index` on two directories.
        return FileDiff(unprefixed, _PREFIX.sub("", old))
    return FileDiff(path)


def _apply_extended_header(file: FileDiff, line: str) -> bool:
    """Apply one of git's extended header lines to `file`. Return False if `line` is not one."""
    if rename_match := re.match(r"(rename|copy) (from|to) (.+)", line):
        if rename_match[2] == "to":
            file.path = _unquote_path(rename_match[3])
        else:
            file.old_path = _unquote_path(rename_match[3])
            file.changes.append(
                f"{'renamed' if rename_match[1] == 'rename' else 'copied'} from {file.old_path}"
            )
    elif line.startswith("new file mode "):
        file.added = True
        file.changes.append(
            {"120000": "new symbolic link", "160000": "new submodule"}.get(line[14:], "new file")
        )
    elif line.startswith("deleted file mode "):
        file.deleted = True
    elif line.startswith(("old mode ", "new mode ")):
        file.changes.append(line)
    elif line == "GIT binary patch" or line.startswith("Binary files "):
        file.binary = True
    else:
        return line.startswith(("index ", "similarity index ", "dissimilarity index "))
    return True


def _apply_header_paths(
    file: FileDiff, old_line: str, new_line: str, *, is_new_side_empty: bool = False
) -> None:
    # A path that ends in a space is followed by a tab.
    (old, _, _), (new, _, timestamp) = (line.rstrip(" ").partition("\t") for line in (old_line, new_line))
    old, new = _unquote_path(old), _unquote_path(new)
    # `diff -N` gives an absent file the epoch as its timestamp. Reproducible builds give it to every file.
    absent = new == _NULL_PATH or (is_new_side_empty and timestamp.startswith(("1970-01-01", "1969-12-31")))
    file.deleted = file.deleted or absent
    if file.path:
        return
    if _NULL_PATH in (old, new):
        file.path = _PREFIX.sub("", old if new == _NULL_PATH else new)
    elif old != new and old.partition("/")[2] == new.partition("/")[2] != "":
        file.path = new.partition("/")[2]
    else:
        prefixed = old[:2] != new[:2] and _PREFIX.match(old) and _PREFIX.match(new)
        old, new = (old[2:], new[2:]) if prefixed else (old.removeprefix("./"), new.removeprefix("./"))
        file.path, file.old_path = new, (old if old != new else None)


def _apply_notice_line(files: list[FileDiff], line: str) -> None:
    """Update `files` from a line that names a file without hunks, or states a change outside hunks."""
    if files and (notice := _CHANGE_NOTICE.fullmatch(line)):
        files[-1].changes.append(notice[1])
    elif binary := _BINARY.fullmatch(line):
        files.append(FileDiff(binary=True))
        _apply_header_paths(files[-1], binary[1], binary[2])
    elif submodule := _SUBMODULE.fullmatch(line):
        files.append(FileDiff(submodule[1], changes=[f"submodule moved {submodule[2]}"]))
    elif only := _ONLY_IN.fullmatch(line):
        files.append(FileDiff(f"{only[1].rstrip('/')}/{only[2]}", binary=True))
