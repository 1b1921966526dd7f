"""Reads WebVTT and SRT transcripts: one session per file, and one utterance per sentence."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any

import webvtt

from anvil.engine.errors import InputError
from anvil.filesystem import read_text
from anvil.sources.input_source import InputSource

ACCEPTED_INPUTS = "WebVTT or SRT transcripts, or a directory of them"

_SUFFIXES = (".vtt", ".srt")
# These only recognise a timing line. webvtt validates its timestamps.
_TIMING_LIKE = re.compile(r"[\d:.,]+ *-+>")
_TIMING_START = re.compile(r"[0-9]+:[\d:.,]+ *-->")
_VOICE = re.compile(r"<v(?:\.[^\s<>]+)?\s+([^<>]+)>")
# Known tags only, because "a < b and c > d" may be speech.
_MARKUP = re.compile(
    r"</?(?:[vcibu]|font|lang|ruby|rt)(?:[.\s][^<>]*)?>|<[\d:.]+>|\{\\an?\d+\}", re.IGNORECASE
)
_WORD_TIME = re.compile(r"<[\d:.]+><c>")
_SPEAKER_LABEL = re.compile(r"(?:>> ?|- )?\[?([^\W\d][^:：\[\]?!]{0,59}?)\]?(?::\s+|：\s*)(.*)", re.DOTALL)
_SENTENCE_END = re.compile(r"[.?!…。？！][\"'”’)]*$")
_UNSPACED = re.compile(r"[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]{2}")
_MAX_PAUSE_SECONDS = 2
_MAX_UTTERANCE_CHARS = 600


@dataclass
class _Cue:
    start: int
    end: int
    speaker: str
    text: str


def read_payload(source: InputSource) -> dict[str, Any] | None:
    if source.path and source.path.is_dir():
        files = [
            f for f in sorted(source.path.rglob("[!.]*")) if f.suffix.lower() in _SUFFIXES and f.is_file()
        ]
        session_ids = {file: file.relative_to(source.path).with_suffix("").as_posix() for file in files}
    else:
        session_ids = {source.path: source.path.stem} if source.path and source.suffix in _SUFFIXES else {}
    return (
        {"sessions": [_read_session(id, file, source.notes) for file, id in session_ids.items()]}
        if session_ids
        else None
    )


def _read_session(id: str, file: Path, notes: list[str]) -> dict[str, Any]:
    cues = sorted(_read_cues(file, notes), key=lambda cue: cue.start)
    if not any(cue.speaker for cue in cues):
        _extract_speaker_labels(cues)
    if cues and not any(cue.speaker for cue in cues):
        notes.append(
            f"{file} names no speakers, so the interviewer's words cannot be told from the participant's."
        )
    utterances = [
        {
            "t": f"{cue.start // 3600:02}:{cue.start // 60 % 60:02}:{cue.start % 60:02}",
            "speaker": cue.speaker,
            "text": cue.text,
        }
        for cue in _join_cues_into_sentences(cues)
    ]
    return {"id": id, "utterances": utterances}


def _read_cues(file: Path, notes: list[str]) -> list[_Cue]:
    """Return one cue for each voice of each caption in `file`, without markup."""
    content = read_text(file)
    is_vtt = content.lstrip().startswith("WEBVTT")
    cues, is_rolling, previous_line = [], bool(_WORD_TIME.search(content)), ""
    for caption in _parse_captions(file, content, notes, is_vtt=is_vtt):
        # webvtt escapes SRT text, including any `<v Name>` tags. `Caption.text` is not used, because it
        # treats the unescaped `< 5 and >` that Zoom writes as a tag.
        lines = [line if is_vtt else html.unescape(line) for line in caption.lines if line.strip()]
        first, *others = lines or [""]
        # In rolling (automatic) captions, each cue repeats the last line of the previous cue.
        new_lines = others if is_rolling and first == previous_line else lines
        previous_line = _MARKUP.sub("", (others or [first])[-1]).strip()
        unvoiced, *voiced = _VOICE.split("\n".join(new_lines))
        start, end = caption.start_in_seconds, caption.end_in_seconds
        for speaker, raw_text in [("", unvoiced), *zip(voiced[::2], voiced[1::2], strict=True)]:
            if text := _MARKUP.sub("", raw_text).strip():
                text = html.unescape(text) if is_vtt else text
                cues.append(_Cue(start, end, html.unescape(speaker).strip(), text))
    return cues


def _parse_captions(file: Path, content: str, notes: list[str], *, is_vtt: bool) -> list[webvtt.Caption]:
    """Parse `content`, and raise `InputError` for a cue that has malformed timings.

    This checks `parse_issues` instead of passing `strict=True`. Strict parsing does not support SRT, and
    it rejects the short timestamps (`0:0:1.0`) that Teams writes.
    """
    lines = [" ".join(line.split()) for line in content.split("\n")]
    for line_number, line in enumerate(lines, 1):
        # webvtt reads such a line as text of the previous cue, and reports no issue.
        if _TIMING_LIKE.match(line) and not _TIMING_START.match(line):
            raise _make_timing_error(file, line_number, is_vtt=is_vtt)
    repaired = list(dropwhile(lambda item: not item[1], _repair_lines(lines, is_vtt=is_vtt)))
    try:
        track = webvtt.from_buffer([line for _, line in repaired], format="vtt" if is_vtt else "srt")
    except webvtt.MalformedFileError:
        raise InputError(
            f"{file}: no transcript. WebVTT begins with WEBVTT, and SRT with a cue's number."
        ) from None
    for issue in track.parse_issues:
        if issue.message.startswith("Cue without text"):
            continue
        line_number = repaired[issue.line - 1][0]
        for timing_line_number, line in repaired[issue.line - 1 : issue.line - 1 + len(issue.lines)]:
            if _TIMING_START.match(line):
                raise _make_timing_error(file, timing_line_number, is_vtt=is_vtt)
        notes.append(f"{file}: line {line_number}: this block is outside any cue, and was not read.")
    return track.captions


def _make_timing_error(file: Path, line_number: int, *, is_vtt: bool) -> InputError:
    example = "00:01:02.000 --> 00:01:05.500" if is_vtt else "00:01:02,000 --> 00:01:05,500"
    hint = "" if is_vtt else ", or begin the file with WEBVTT"
    return InputError(f"{file}: line {line_number}: write the times as {example}{hint}.")


def _repair_lines(lines: list[str], *, is_vtt: bool) -> Iterator[tuple[int, str]]:
    """Yield `(original line number, text)`, repairing the mistakes that make webvtt lose a cue's text.

    They are a missing SRT cue number, an arrow in WebVTT text, and a blank line after the timings.
    """
    previous = ""
    for index, line in enumerate(lines):
        if _TIMING_START.match(line):
            if not (is_vtt or previous.isdigit()):
                yield index + 1, "0"
            yield index + 1, line
        elif line:
            yield index + 1, line.replace("-->", "--&gt;") if is_vtt else line
        elif not (
            _TIMING_START.match(lines[index - 1]) and _starts_with_speech(lines[index + 1 : index + 3])
        ):
            yield index + 1, line
        previous = line or previous


def _starts_with_speech(lines: list[str]) -> bool:
    """Return whether the first of `lines` is cue text, and not a comment or the start of the next cue."""
    return any(lines[:1]) and not any(_TIMING_START.match(line) or line.startswith("NOTE") for line in lines)


def _extract_speaker_labels(cues: list[_Cue]) -> None:
    """Move `Name:` prefixes, as Zoom writes them, to `speaker`.

    Other phrases before a colon stay in the text.
    """
    lines = [_Cue(cue.start, cue.end, "", line) for cue in cues for line in cue.text.split("\n")]
    labels = [_SPEAKER_LABEL.fullmatch(line.text) for line in lines]
    counts = Counter(label[1] for label in labels if label)
    mostly_labelled = counts.total() * 2 >= len(cues)

    def is_speaker_name(label: str) -> bool:
        looks_like_name = " " not in label or not any(word[0].islower() for word in label.split()[-1:])
        return (mostly_labelled and (looks_like_name or counts[label] > 1)) or (
            looks_like_name and counts[label] > 1
        )

    speaker, cue_start = "", None
    for line, label in zip(lines, labels, strict=True):
        if label and is_speaker_name(label[1]):
            speaker, line.text = label[1].strip(), label[2]
        elif mostly_labelled and (line.start, line.end) != cue_start:
            # If most cues are labelled, an unlabelled one has no speaker. Otherwise the previous speaker
            # continues.
            speaker = ""
        line.speaker, cue_start = speaker, (line.start, line.end)
    cues[:] = [line for line in lines if line.text]


def _join_cues_into_sentences(cues: list[_Cue]) -> list[_Cue]:
    """Join cues that break in mid-sentence, because a quote cannot span two utterances."""
    joined: list[_Cue] = []
    for cue in cues:
        for line in filter(None, map(str.strip, cue.text.split("\n"))):
            previous = joined[-1] if joined else None
            if previous and previous.speaker == cue.speaker and _continues_utterance(previous, cue):
                previous.text += ("" if _UNSPACED.match(previous.text[-1] + line[0]) else " ") + line
                previous.end = cue.end
            else:
                joined.append(_Cue(cue.start, cue.end, cue.speaker, line))
    return joined


def _continues_utterance(previous: _Cue, cue: _Cue) -> bool:
    if len(previous.text) > _MAX_UTTERANCE_CHARS:
        return False
    same_cue = previous.end == cue.end
    return same_cue or (
        cue.start - previous.end <= _MAX_PAUSE_SECONDS and not _SENTENCE_END.search(previous.text[-6:])
    )
