"""Reading the diff of a TARGET in a git repository."""

import os
import re
from codecs import BOM_UTF8
from dataclasses import replace
from functools import partial
from pathlib import Path

from anvil.engine.diff import format_git_header
from anvil.engine.diff_decoding import decode_diff
from anvil.engine.encoding import decode_text
from anvil.engine.errors import InputError
from anvil.engine.gate import is_secret_path
from anvil.engine.text import format_count
from anvil.sources.base_branch import BASE_ADVICE, find_base_branch
from anvil.sources.encryption import EncryptionFilters
from anvil.sources.git import Repository
from anvil.sources.patches import BINARY_NOTICE, decode_patch, read_file_versions
from anvil.sources.review_input import ReviewInput
from anvil.sources.snapshot import INDEX, GitTree, read_file_under_root

_UNCOMMITTED_CHANGES_NOTE = "This is the branch's commits. For the edits since, review `uncommitted`."


def read_target(repository: Repository, target: str | None) -> ReviewInput:
    """Read `target`: a commit, a range, a path, `branch`, `staged` or `uncommitted`.

    If `target` is None, read the branch's commits since its base or, if there are none, the uncommitted
    changes.
    """
    if target == "":
        raise InputError("TARGET is empty. Check for an unset shell variable, or omit the argument.")
    if target in (None, "branch"):
        if head := repository.resolve_commit("HEAD"):
            return _read_branch(repository, head, is_detected=target is None)
        if target:
            raise InputError(f"{repository.root} has no commit yet. Review `staged` or a path.")
    if target is None or target in ("uncommitted", "staged"):
        return _read_uncommitted(repository, staged=target == "staged")
    if commit := repository.resolve_commit(target):
        header = repository.read_output("cat-file", "commit", commit).partition("\n\n")[0]
        parent = re.search(r"(?m)^parent (\w+)", header)
        if parent and not repository.resolve_commit(parent[1]):
            raise InputError(
                f"The parent of {target} is not in this shallow clone. Run `git fetch --deepen=1`."
            )
        return _read_commit_diff(repository, target, parent[1] if parent else repository.empty_tree, commit)
    for path in (Path(target).resolve(), (repository.root / target).resolve()):
        if os.path.exists(path) and path.is_relative_to(repository.root):
            return _read_files_as_diff(repository, path.relative_to(repository.root).as_posix())
    if ".." in target:
        return _read_range(repository, target)
    raise InputError(
        f"{target!r} is not a commit, a range or a path in {repository.root}. A diff file goes with --input."
    )


def _read_branch(repository: Repository, head: str, *, is_detected: bool) -> ReviewInput:
    """Read the commits since the base branch or, if `is_detected` and there are none, uncommitted changes."""
    base = find_base_branch(repository)
    name = f"{base.name}...HEAD"
    if not (merge_base := repository.read_output("merge-base", base.commit, head, exit_codes=(0, 1))):
        raise InputError(f"{name}: the revisions have no merge base in this clone. {BASE_ADVICE}")
    review_input = _read_commit_diff(repository, name, merge_base, head)
    if is_detected and not repository.is_bare:
        if review_input.payload["diff"]:
            edited = repository.read_patch("HEAD", None)
            notes = (_UNCOMMITTED_CHANGES_NOTE,) if edited else ()
            return replace(review_input, notes=(*notes, *_describe_untracked(repository)))
        review_input = _read_uncommitted(repository, staged=False)
    if not review_input.payload["diff"] and (not base.is_certain or repository.is_shallow):
        raise InputError(f"HEAD has no changes since {base.name}, which may not be its base. {BASE_ADVICE}")
    return review_input


def _read_commit_diff(repository: Repository, name: str, base: str, head: str) -> ReviewInput:
    return _read_change(name, GitTree(repository, head), base, head)


def _read_change(name: str, tree: GitTree, base: str, head: str | None) -> ReviewInput:
    """Read the change from `base` to `tree`, which is the commit `head`, the index or the work tree."""
    repository, base_tree = tree.repository, GitTree(tree.repository, base)
    diff, secret_paths = decode_patch(
        repository.read_patch(base, head, staged=tree.revision == INDEX),
        partial(read_file_versions, base_tree.read_file, tree.read_file),
        partial(EncryptionFilters(repository).find_encrypted_changed_paths, base=base, head=head),
    )
    return ReviewInput(
        name, {"diff": diff}, tree, head, base=base, base_files=base_tree, secret_paths=secret_paths
    )


def _read_range(repository: Repository, target: str) -> ReviewInput:
    left, dots, right = re.split(r"(\.\.\.?)", target, maxsplit=1)
    base, head = repository.resolve_commit(left or "HEAD"), repository.resolve_commit(right or "HEAD")
    if base is None or head is None:
        missing = (right if base else left) or "HEAD"
        raise InputError(
            f"{target}: {missing!r} is not a commit in {repository.root}. Check it, or fetch it."
        )
    if dots == "...":
        base = repository.read_output("merge-base", base, head, exit_codes=(0, 1))
        if not base:
            raise InputError(f"{target}: the revisions have no merge base. Fetch more history, or use `..`.")
    return _read_commit_diff(repository, target, base, head)


def _read_uncommitted(repository: Repository, *, staged: bool) -> ReviewInput:
    tree = GitTree(repository, INDEX if staged else None)
    base = repository.resolve_commit("HEAD") or repository.empty_tree
    review_input = _read_change("staged" if staged else "uncommitted", tree, base, None)
    notes = () if staged else _describe_untracked(repository)
    if notes and not review_input.payload["diff"]:
        raise InputError(f"There is nothing to review in the tracked files. {notes[0]}")
    return replace(review_input, notes=notes)


def _describe_untracked(repository: Repository) -> tuple[str, ...]:
    """Return a note that lists the untracked files and directories, if there are any."""
    if not (paths := repository.list_untracked("--directory", "--no-empty-directory")):
        return ()
    return (
        f"{format_count(len(paths), 'untracked path')} left out ({', '.join(paths)}). `git add -N` "
        f"brings one in.",
    )


def _format_added_hunk(data: bytes) -> bytes:
    lines = data.removesuffix(b"\n").split(b"\n")
    return b"@@ -0,0 +1,%d @@\n+%b\n" % (len(lines), b"\n+".join(lines))


def _read_files_as_diff(repository: Repository, prefix: str) -> ReviewInput:
    """Read the files under `prefix` as a diff that adds each of them."""
    untracked = repository.list_untracked("--", prefix)
    paths = sorted({*repository.read_entries("ls-files", "-z", "--", prefix), *untracked})
    if not paths:
        raise InputError(f"{prefix}: git tracks no file there, or ignores it. Check the path.")
    patch, secret_paths = [], EncryptionFilters(repository).find_encrypted_paths(paths)
    for path in paths:
        if not os.path.lexists(repository.root / path) and "\ufffd" not in path:
            continue  # It is deleted, whereas a name that is not UTF-8 is listed as unreadable.
        data = (
            b""
            if path in secret_paths or is_secret_path(path)
            else read_file_under_root(repository.root, path)
        )
        if data is None or b"\0" in data:
            # As in a diff, only a NUL makes a file binary, and UTF-16 and UTF-32 text is exempt.
            decoded = decode_text(data) if data else None
            data = decoded.text.encode() if decoded and "\0" not in decoded.text else None
        if data is None:
            content = f"{BINARY_NOTICE}\n".encode()
        else:
            content = _format_added_hunk(data.removeprefix(BOM_UTF8)) if data else b""
        patch.append(decode_diff(f"{format_git_header(path, path)}\n".encode() + content))
    return ReviewInput(
        prefix,
        {"diff": "".join(patch)},
        GitTree(repository, None, untracked),
        base=repository.empty_tree,
        paths=(prefix,),
        base_files=GitTree(repository, repository.resolve_commit("HEAD") or repository.empty_tree),
        secret_paths=secret_paths,
    )
