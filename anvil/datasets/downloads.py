"""Files of a public data set at a pinned commit, from a local clone or a verified download."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
lazy import pooch

from anvil.engine.errors import AnvilError, InputError, format_validation_error
from anvil.sources.files import read_json

HOST = "https://raw.githubusercontent.com"
PINS = Path(__file__).with_name("pins.json")
_MAX_DOWNLOAD_BYTES = 1 << 24
_TIMEOUT_SECONDS = 60


@dataclass
class _SizeLimitedWriter:
    """The output file of a download. It rejects an oversized response before that fills the disk."""

    write_chunk: Callable[[bytes], int]
    byte_count: int = 0

    def write(self, chunk: bytes) -> None:
        self.byte_count += self.write_chunk(chunk)
        if self.byte_count > _MAX_DOWNLOAD_BYTES:
            raise ValueError(f"the response exceeds {_MAX_DOWNLOAD_BYTES} bytes")

    def flush(self) -> None:
        """Do nothing: the caller closes the underlying file."""


def _download_with_size_limit(url: str, output_path: str, registry: object) -> None:
    with open(output_path, "wb") as file:
        pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)(url, _SizeLimitedWriter(file.write), registry)


@dataclass
class PinnedRepository:
    name: str
    repository: str
    commit: str
    checksums: Mapping[str, str]
    """The SHA-256 of each file, by its path in the repository."""
    data_dir: Path | None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_pin_file(cls, name: str, data_dir: Path | None) -> PinnedRepository:
        return cls(name=name, data_dir=data_dir, **read_json(PINS)[name])

    def read_validated_json[T](self, path: str, schema: type[T]) -> T:
        file = (
            self._download_to_cache(path)
            if self.data_dir is None
            else self._find_local_file(self.data_dir, path)
        )
        try:
            return TypeAdapter(schema).validate_python(read_json(file))
        except ValidationError as error:
            raise InputError(
                f"{file}: {format_validation_error(error)}. Use {self.repository} at {self.commit}."
            ) from None

    def _matches_checksum(self, path: str, data: bytes) -> bool:
        # A git checkout may have converted line endings to CRLF.
        encodings = (data, data.replace(b"\r\n", b"\n"))
        return any(hashlib.sha256(form).hexdigest() == self.checksums[path] for form in encodings)

    def _find_local_file(self, directory: Path, path: str) -> Path:
        for root in (directory / self.name, directory / self.repository.partition("/")[2], directory):
            if (file := root / path).is_file():
                if not self._matches_checksum(path, file.read_bytes()):
                    self.notes.append(
                        f"{path} is not the pinned file, so figures may differ from the published."
                    )
                return file
        raise InputError(
            f"data_dir: {directory} holds no {self.name}/{path}. Put a clone of {self.repository} there, "
            "or leave data_dir out to download it."
        )

    def _download_to_cache(self, path: str) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        file = cache / "anvil" / f"{self.name}-{self.commit[:12]}" / path
        if file.is_file() and self._matches_checksum(path, file.read_bytes()):
            return file
        url = f"{HOST}/{self.repository}/{self.commit}/{path}"
        logger = pooch.get_logger()
        was_disabled, logger.disabled = logger.disabled, True  # Its log lines would appear in reports.
        try:
            pooch.retrieve(
                url, self.checksums[path], file.name, file.parent, downloader=_download_with_size_limit
            )
        except OSError as error:
            raise AnvilError(f"{url} could not be downloaded ({error}). Pass a clone as data_dir.") from None
        except ValueError:
            raise AnvilError(
                f"{url} does not have the pinned checksum, so it was not used. Try again."
            ) from None
        finally:
            logger.disabled = was_disabled
        return file
