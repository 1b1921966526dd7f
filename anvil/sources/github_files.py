"""The files of a commit that is on GitHub and not in the local repository."""

import hashlib
import io
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import batched
from urllib.parse import quote

from anvil.engine.encoding import decode_text
from anvil.engine.errors import AnvilError
from anvil.engine.gate import MAX_BYTES
from anvil.packs.evidence import EvidenceError
from anvil.sources.github import PAGE_SIZE, Project
from anvil.sources.snapshot import FileSource
lazy from anvil.sources.github_client import GitHubClient, GitHubError, NotAccessibleError


class RemoteFiles(FileSource):
    """Downloads one file at a time, for a caller that reads a few."""

    # Not a dataclass, which would evaluate the annotation of `client` and so import githubkit at startup.
    def __init__(self, client: GitHubClient, project: Project, commit: str) -> None:
        self.client, self.project, self.commit = client, project, commit
        self._downloads: dict[str, bytes | None] = {}

    def list_paths(self) -> list[str]:
        blob_ids, is_complete = self._listing
        return list(blob_ids if is_complete else {**self._tarball, **blob_ids})

    def read_file(self, path: str) -> bytes | None:
        if path not in self._downloads and not {"", ".", ".."} & set(path.split("/")):
            try:
                route = f"{self.project.route}/contents/{quote(path)}"
                self._downloads[path] = self.client.download_bytes(route, ref=self.commit)
            except GitHubError as error:
                if error.status != 404:
                    raise
                self._downloads[path] = None
        return self._downloads.get(path)

    def find_paths_containing(self, text: str) -> list[str]:
        return [
            path
            for path, data in self.read_files(self.list_paths(), MAX_BYTES)
            if data and (decoded := decode_text(data)) and text in decoded.text
        ]

    @cached_property
    def _listing(self) -> tuple[dict[str, str], bool]:
        """The blob id of each regular file of at most `MAX_BYTES`, and whether GitHub listed them all."""
        try:
            tree = self.client.get_json(f"{self.project.route}/git/trees/{self.commit}", recursive=1)
        except NotAccessibleError:
            tree = {}
        blob_ids = {
            entry["path"]: entry["sha"]
            for entry in tree.get("tree", ())
            if entry["mode"].startswith("100") and entry["size"] <= MAX_BYTES
        }
        return blob_ids, not tree.get("truncated", True)

    @cached_property
    def _tarball(self) -> dict[str, bytes | None]:
        """The content of each file that `git archive` exports. A link or a file over `MAX_BYTES` is None."""
        data = self.client.download_bytes(f"{self.project.route}/tarball/{self.commit}")
        with tarfile.open(fileobj=io.BytesIO(data), mode="r|gz") as archive:
            return {
                member.name.partition("/")[2]: stream.read() if stream else None
                for member in archive
                if not member.isdir()
                for stream in [member.isfile() and member.size <= MAX_BYTES and archive.extractfile(member)]
            }


class TarballFiles(RemoteFiles):
    """Downloads the tarball when a tool first reads a file.

    The tarball lacks `export-ignore` files and rewrites `export-subst` ones, so those are fetched singly.
    """

    def list_paths(self) -> list[str]:
        with _convert_to_evidence_error():
            return super().list_paths()

    def read_file(self, path: str) -> bytes | None:
        with _convert_to_evidence_error():
            blob_ids, is_complete = self._listing
            if path in self._stale_paths or not (is_complete or path in self._tarball):
                return super().read_file(path)
            return self._tarball.get(path) if path in blob_ids or not is_complete else None

    def read_files(self, paths: Sequence[str], max_bytes: int) -> Iterator[tuple[str, bytes | None]]:
        with _convert_to_evidence_error():
            missing = [path for path in paths if path in self._stale_paths and path not in self._downloads]
            for batch in batched(missing if self.client.is_authenticated else (), PAGE_SIZE, strict=False):
                self._download_batch(batch)
        return super().read_files(paths, max_bytes)

    @cached_property
    def _stale_paths(self) -> set[str]:
        """The files that the tarball lacks, or holds with other content than the commit does."""
        blob_ids = self._listing[0]
        return {path for path in blob_ids if _hash_blob(self._tarball.get(path)) != blob_ids[path]}

    def _download_batch(self, paths: Sequence[str]) -> None:
        """Download UTF-8 files in one request. GraphQL cannot return the bytes of the others."""
        blob_ids = [self._listing[0][path] for path in paths]
        fields = " ".join(
            f'blob{index}: object(oid: "{blob_id}") {{ ... on Blob {{ text }} }}'
            for index, blob_id in enumerate(blob_ids)
        )
        selection = f"repository(owner: $owner, name: $name) {{ {fields} }}"
        query = f"query($owner: String!, $name: String!) {{ {selection} }}"
        blobs = self.client.execute_graphql(query, owner=self.project.owner, name=self.project.name)[
            "repository"
        ]
        for index, path in enumerate(paths):
            data = ((blobs[f"blob{index}"] or {}).get("text") or "").encode(errors="replace")
            if _hash_blob(data) == blob_ids[index]:
                self._downloads[path] = data


def _hash_blob(data: bytes | None) -> str | None:
    if data is None:
        return None
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()


@contextmanager
def _convert_to_evidence_error() -> Iterator[None]:
    try:
        yield
    except (AnvilError, tarfile.TarError) as error:
        raise EvidenceError(f"The pull request's files could not be downloaded: {error}") from None
