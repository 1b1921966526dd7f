"""Decoding a unified diff, in which each file, and each side of a file, has its own encoding."""

import codecs
import re
from collections.abc import Callable

from anvil.engine.diff import FileDiff, format_change_notice, normalize_diff, parse_diff
from anvil.engine.encoding import DecodedText, decode_text
from anvil.engine.errors import InputError

type Versions = tuple[bytes, bytes]
"""A file's content before and after a change."""
type VersionReader = Callable[[FileDiff], Versions | None]

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def decode_diff(data: bytes, read_versions: VersionReader = lambda _: None) -> str:
    """Decode a diff, and add a notice to each file whose encoding, BOM or line endings change.

    A file's encoding is detected from what `read_versions` returns, or from its hunks if that is None.
    """
    text = data.decode("utf-8-sig", errors="surrogateescape")
    has_legacy_bytes = not text.isascii() and _UNDECODED_BYTE.search(text)
    if not (has_legacy_bytes or "\r" in text or "\ufeff" in text):
        return text
    normalized = normalize_diff(text)
    try:
        files = parse_diff(normalized)
    except InputError:
        return data.decode("utf-8-sig", errors="replace")  # The pack reports the error, with the file's name.
    lines, raw_lines = normalized.split("\n"), text.split("\n")
    for file in files:
        if file.hunks and not file.binary:
            notices = [
                *_decode_hunks(file, lines, read_versions),
                *_describe_bom_change(file, lines),
                *_describe_line_ending_change(file, raw_lines),
            ]
            lines[file.hunks[-1].line_indexes[-1]] += "".join(f"\n{notice}" for notice in notices)
    return _encode_line("\n".join(lines)).decode(errors="replace")


def decode_versions(old: bytes, new: bytes) -> tuple[DecodedText | None, DecodedText | None]:
    """Decode two versions of a file. Either is None if it is binary."""
    before, after = decode_text(old), decode_text(new)
    if before and after and before.encoding != after.encoding:
        is_legacy = not (before.encoding.startswith("utf") or after.encoding.startswith("utf"))
        shared_lines = set(before.text.splitlines()) & set(after.text.splitlines())
        is_converted = any(
            line.encode(before.encoding, "replace") != line.encode(after.encoding, "replace")
            for line in shared_lines
        )
        # Unless a line was converted, two different legacy encodings are a misdetection on short input.
        if is_legacy and not is_converted and (both := decode_text(old + b"\n" + new)):
            before, after = (
                DecodedText(data.decode(both.encoding, "backslashreplace"), both.encoding, has_bom=False)
                for data in (old, new)
            )
    return before, after


def _encode_line(line: str) -> bytes:
    return line.encode(errors="surrogateescape")


def _find_line_indexes(file: FileDiff, lines: list[str], marks: str) -> list[int]:
    """Return the indexes of the hunk lines of `file` that begin with one of `marks`."""
    return [
        index for hunk in file.hunks for index in hunk.line_indexes[1:] if (lines[index][:1] or " ") in marks
    ]


def _decode_hunks(file: FileDiff, lines: list[str], read_versions: VersionReader) -> list[str]:
    """Decode the file's hunks in `lines`, in place. Returns a notice if its encoding changes."""
    indexes = [index for hunk in file.hunks for index in hunk.line_indexes]
    if not any(_UNDECODED_BYTE.search(lines[index]) for index in indexes):
        return []
    headings = "".join(f"{hunk.heading}\n" for hunk in file.hunks)
    old, new = read_versions(file) or (
        _encode_line(headings + "".join(f"{lines[i][1:]}\n" for i in _find_line_indexes(file, lines, marks)))
        for marks in (" -", " +")
    )
    old_encoding, new_encoding = (side.encoding if side else "utf-8" for side in decode_versions(old, new))
    for index in indexes:
        data = _encode_line(lines[index])
        encoding = old_encoding if data.startswith((b"-", b"@")) else new_encoding
        line = data.decode(encoding, errors="backslashreplace")
        # Shift-JIS and Big5 have two codes for some characters. The bytes of the second are shown.
        is_reversible = line.encode(encoding, errors="replace") == data
        lines[index] = line if is_reversible else _escape_bytes(data, encoding)
    if old_encoding == new_encoding or old.isascii() or not new:
        return []
    return [] if new.isascii() else [format_change_notice("encoding", old_encoding, new_encoding)]


def _escape_bytes(data: bytes, encoding: str) -> str:
    """Decode `data`, with `\\xNN` for each character that `encoding` would write back differently."""
    decoder = codecs.getincrementaldecoder(encoding)(errors="backslashreplace")
    line, start = "", 0
    for end in range(1, len(data) + 1):
        if character := decoder.decode(data[end - 1 : end], final=end == len(data)):
            is_reversible = character.encode(encoding, errors="replace") == data[start:end]
            line += character if is_reversible else data[start:end].decode("ascii", "backslashreplace")
            start = end
    return line


def _describe_bom_change(file: FileDiff, lines: list[str]) -> list[str]:
    old, new = (_find_line_indexes(file, lines, marks) for marks in (" -", " +"))
    if not (old and new and file.hunks[0].passage.start == 1):
        return []
    before, after = ("utf-8" + " with BOM" * lines[side[0]].startswith("\ufeff", 1) for side in (old, new))
    return [format_change_notice("encoding", before, after)] if before != after else []


def _describe_line_ending_change(file: FileDiff, raw_lines: list[str]) -> list[str]:
    removed = {raw_lines[index][1:] for index in _find_line_indexes(file, raw_lines, "-")}
    added = {raw_lines[index][1:] for index in _find_line_indexes(file, raw_lines, "+")}
    if any(f"{line}\r" in added for line in removed - added):
        return [format_change_notice("line endings", "LF", "CRLF")]
    if any(f"{line}\r" in removed for line in added - removed):
        return [format_change_notice("line endings", "CRLF", "LF")]
    return []
