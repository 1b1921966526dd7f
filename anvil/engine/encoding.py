"""Decoding the bytes of a text file."""

from contextlib import suppress
from dataclasses import dataclass

lazy import chardet

_BOM = "\ufeff"
# Each further candidate makes short Western text more often misread. The UTF-16 and UTF-32 entries name
# a byte order, so that it can be written back. Encodings that reinterpret ASCII, such as UTF-7, are absent.
_CANDIDATE_ENCODINGS = (
    *("ascii", "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"),
    *("cp1252", "iso8859-1", "cp1251", "gb18030", "cp932", "euc_jis_2004", "cp949", "big5hkscs"),
)


@dataclass(frozen=True, slots=True)
class DecodedText:
    """A file's text, and how it was stored."""

    text: str
    """Without a BOM, and with its line endings unchanged."""
    encoding: str
    """The name of a Python codec that neither writes nor strips a BOM. ASCII is `utf-8`."""
    has_bom: bool

    def encode_text(self, text: str) -> bytes:
        """Encode `text` as this file was stored. Raises `UnicodeEncodeError` if `encoding` cannot hold it."""
        return (_BOM * self.has_bom + text).encode(self.encoding)


def list_encoded_forms(text: str) -> set[bytes]:
    """Return `text` in each ASCII-compatible encoding that `decode_text` detects and that can encode it."""
    forms = set()
    for encoding in _CANDIDATE_ENCODINGS:
        if not encoding.startswith(("utf-16", "utf-32")):
            with suppress(UnicodeEncodeError):
                forms.add(text.encode(encoding))
    return forms


def decode_text(data: bytes) -> DecodedText | None:
    """Decode `data` in the encoding that chardet detects. Returns None for binary data."""
    encoding = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=_CANDIDATE_ENCODINGS,
        no_match_encoding="iso8859-1",
        prefer_superset=False,
        compat_names=False,
    )["encoding"]
    if encoding is None:
        return None
    text = data.decode(encoding, errors="backslashreplace")  # chardet accepts a truncated last character.
    return DecodedText(text.removeprefix(_BOM), encoding.replace("ascii", "utf-8"), text.startswith(_BOM))
