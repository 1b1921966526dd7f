"""Turning a patch from git or GitHub into the text that is reviewed."""

import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from anvil.engine.diff import FileDiff, format_change_notice, parse_diff
from anvil.engine.diff_decoding import VersionReader, Versions, decode_diff, decode_versions
from anvil.engine.encoding import DecodedText
from anvil.engine.gate import is_secret_path
from anvil.sources.git import Repository

BINARY_NOTICE = "Binary files differ"
"""A placeholder for a file's hunks. `decode_patch` replaces it if the file is text."""

_BINARY_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".gif", ".webp", ".avif", ".ico", ".pdf", ".mp3", ".mp4", ".mov", ".wav"),
    *(".woff", ".woff2", ".ttf", ".otf", ".zip", ".gz", ".jar", ".whl", ".parquet", ".xlsx", ".docx"),
)
"""Files with these suffixes are assumed to be binary, which saves a download or a subprocess for each."""
_CONTENT_START = re.compile(rb"\n(?:--- |@@ |Binary files )")


def decode_patch(
    patch: bytes,
    read_versions: VersionReader,
    find_secret_paths: Callable[[list[str]], frozenset[str]],
) -> tuple[str, frozenset[str]]:
    """Decode `patch`, with hunks for text that git treated as binary, such as UTF-16 or `-diff` files.

    Returns the text, and the paths whose content is omitted because `find_secret_paths` selected them.
    """
    preamble, *sections = (b"\n" + patch).split(b"\ndiff --git ")
    sections = [b"diff --git " + section.removesuffix(b"\n") + b"\n" for section in sections]
    headers = [_CONTENT_START.split(section, maxsplit=1)[0] for section in sections]
    files = [parse_diff(header.decode(errors="replace"))[0] for header in headers]
    names = [name for file in files for name in (file.path, file.old_path) if name]
    secret_names = find_secret_paths(names) if names else frozenset()
    secret_paths = frozenset(file.path for file in files if {file.path, file.old_path} & secret_names)

    def read_unless_secret(file: FileDiff) -> Versions | None:
        return (
            None if is_secret_path(file.path) or is_secret_path(file.old_path or "") else read_versions(file)
        )

    parts = [preamble[1:].decode(errors="replace").removesuffix("\n") + "\n"] if preamble else []
    for file, header, section in zip(files, headers, sections, strict=True):
        header_text = header.decode(errors="replace").removesuffix("\n") + "\n"
        is_binary = section.startswith(b"\nBinary files ", len(header))
        may_be_text = is_binary and not file.deleted and not file.path.lower().endswith(_BINARY_SUFFIXES)
        versions = read_unless_secret(file) if may_be_text and file.path not in secret_paths else None
        if file.path in secret_paths:
            parts.append(header_text)
        elif versions and (hunks := _diff_versions(*versions)) is not None:
            parts.append(header_text + hunks)
        else:
            parts.append(decode_diff(section, read_unless_secret))
    return "".join(parts) if patch else "", secret_paths


def read_file_versions(
    read_old: Callable[[str], bytes | None], read_new: Callable[[str], bytes | None], file: FileDiff
) -> Versions | None:
    """Read `file` before and after its change. Returns None if either version is unreadable."""
    if (new := b"" if file.deleted else read_new(file.path)) is None:
        return None
    old = b"" if file.added else read_old(file.old_path or file.path)
    return None if old is None else (old, new)


def _diff_versions(old: bytes, new: bytes) -> str | None:
    """Return the hunks between `old` and `new`, and any encoding notice. None if `new` is binary."""
    before, after = decode_versions(old, new)
    if after is None or "\0" in after.text:
        return None
    if before and "\0" in before.text:
        before = None
    with TemporaryDirectory() as directory:
        Path(directory, "old").write_bytes(before.text.encode() if before else b"")
        Path(directory, "new").write_bytes(after.text.encode())
        flags = ("--no-index", "--text", "--unified=3", "--no-color", "--no-ext-diff", "--no-textconv")
        patch = Repository(Path(directory)).run_command("diff", *flags, "old", "new", exit_codes=(0, 1))
    hunks = "".join(decode_diff(patch).partition("\n@@ ")[1:]).removeprefix("\n")
    old_encoding, new_encoding = _describe_encoding(before), _describe_encoding(after)
    if old and new and old_encoding != new_encoding:
        return f"{hunks}{format_change_notice('encoding', old_encoding, new_encoding)}\n"
    return hunks


def _describe_encoding(decoded: DecodedText | None) -> str:
    return decoded.encoding + " with BOM" * decoded.has_bom if decoded else "binary"
