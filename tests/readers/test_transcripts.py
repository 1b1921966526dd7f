"""WebVTT and SRT, as Zoom, Teams and subtitle tools write them."""

import pytest

from anvil import InputError
from tests.support.inputs import build_plan, get_rules_and_paths, read_payload, write_input_file

DOMAIN = "requirement-research"
ZOOM = """WEBVTT

1
00:00:01.000 --> 00:00:03.000
Interviewer: How long does it take?

2
00:00:03.500 --> 00:00:05.000
Participant 7: The thing is: an export takes

3
00:00:05.200 --> 00:00:08.000
Participant 7: ten minutes if rows < 5 & columns > 9.
"""
TEAMS = """WEBVTT

NOTE duration:"00:00:08"

3f2a/17-0
00:00:03.500 --> 00:00:05.000
<v Participant 7>The thing is: an export
takes</v>

3f2a/12-0
0:0:1.0 --> 0:0:3.0
<v Interviewer>How long does it take?</v>

3f2a/17-1
00:00:05.200 --> 00:00:08.000
<v Participant 7><i>ten</i> minutes if rows &lt; 5 &amp; columns &gt; 9.</v>
"""
SRT = ZOOM.removeprefix("WEBVTT\n\n").replace(".000", ",000").replace(".500", ",500").replace(".200", ",200")


def read_utterances(name, text):
    [session] = read_payload(DOMAIN, write_input_file(name, text))["sessions"]
    return [tuple(utterance.values()) for utterance in session["utterances"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.vtt", ZOOM), ("a.vtt", TEAMS), ("a.srt", SRT), ("a.SRT", "\ufeff\n" + SRT.replace("\n", " \r\n"))],
    ids=["zoom", "teams", "srt", "windows"],
)
def test_speakers_and_times_are_read_and_sentences_are_joined(name, text):
    assert read_utterances(name, text) == [
        ("00:00:01", "Interviewer", "How long does it take?"),
        ("00:00:03", "Participant 7", "The thing is: an export takes ten minutes if rows < 5 & columns > 9."),
    ]


def test_voices_in_one_cue_are_split_and_cjk_is_joined_without_spaces():
    text = "WEBVTT\n\n00:01.000 --> 00:02.000\n<v 甲>慢吗？</v> <v 乙>导出一次</v>\n\n"
    text += "00:02.000 --> 00:04.000\n<v 乙>要十分钟。\n"
    assert read_utterances("a.vtt", text) == [
        ("00:00:01", "甲", "慢吗？"),
        ("00:00:01", "乙", "导出一次要十分钟。"),
    ]


def test_unlabelled_zoom_cue_has_no_speaker():
    write_input_file("a.vtt", ZOOM + "\n4\n00:00:09.000 --> 00:00:10.000\nWhat I need is: a button.\n")
    assert get_rules_and_paths(DOMAIN, "a.vtt") == [("unattributed", "interview/a/2")]


def test_transcript_without_speakers_adds_a_note():
    path = write_input_file("a.srt", SRT.replace("Interviewer: ", "").replace("Participant 7: ", ""))
    assert get_rules_and_paths(DOMAIN, path) == []
    assert "names no speakers" in build_plan(DOMAIN, path).notes[0]


def test_directory_gives_one_session_per_file():
    for name, text in (("p1/audio.vtt", ZOOM), ("p2/audio.srt", SRT), ("p2/chat.txt", "hi")):
        write_input_file(f"calls/{name}", text)
    assert [session["id"] for session in read_payload(DOMAIN, "calls")["sessions"]] == [
        "p1/audio",
        "p2/audio",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ZOOM.replace("03.500 -->", "03.500 ->"), "line 8: write the times as"),
        (ZOOM.replace("00:00:05.200", "00:00:05,200"), "line 12: write the times as"),
        ("Some notes.", "no transcript"),
        ("", "no transcript"),
    ],
    ids=range(4),
)
def test_malformed_transcript_raises_input_error(text, cause):
    with pytest.raises(InputError, match=cause):
        read_utterances("a.vtt", text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.srt", SRT.replace("\n2\n", "\n")),
        ("a.srt", SRT.removeprefix("1\n")),
        ("a.vtt", ZOOM.replace("05.000\n", "05.000\n \n")),
        ("a.vtt", ZOOM.replace("\n2\n", "\nempty\n00:00:03.100 --> 00:00:03.200\n\n2\n")),
    ],
    ids=["no number", "no first number", "a blank line", "an empty cue"],
)
def test_minor_formatting_error_loses_no_cue(name, text):
    assert read_utterances(name, text) == read_utterances("clean.vtt", ZOOM)


def test_arrow_in_cue_text_is_preserved():
    assert (
        read_utterances("a.vtt", ZOOM.replace("it take?", "A --> B take?"))[0][2]
        == "How long does A --> B take?"
    )


def test_rolling_captions_are_read_once():
    cues = [" \nthe<00:00.500><c> export</c>", "the export\n ", "the export\nis<00:02.500><c> slow</c>"]
    text = "".join(f"\n00:0{n}.000 --> 00:0{n + 1}.000 align:start\n{cue}\n" for n, cue in enumerate(cues))
    assert read_utterances("a.vtt", "WEBVTT\n" + text) == [("00:00:00", "", "the export is slow")]


@pytest.mark.parametrize(
    ("old", "new", "line_number"),
    [("03,500 -->", "03,500 ->", 5), ("00:00:05,200", "00:05,200", 9), ("00:00:08,000", "later", 9)],
)
def test_srt_timing_error_names_the_line_in_the_original_file(old, new, line_number):
    with pytest.raises(InputError, match=f"line {line_number}: write the times as"):
        read_utterances("a.srt", SRT.removeprefix("1\n").replace(old, new))


def test_srt_markup_is_removed_and_character_references_stay_literal():
    text = '1\n00:00:01,000 --> 00:00:02,000\n{\\an8}<v Ann><font color="red">Type</font> &amp; here.\n'
    text += "\n2\n00:00:03,000 --> 00:00:04,000\n"
    assert read_utterances("a.srt", text) == [("00:00:01", "Ann", "Type &amp; here.")]


def test_text_outside_any_cue_is_reported():
    path = write_input_file("a.vtt", ZOOM + "\nA paragraph with no timings.\n")
    assert "line 15: this block is outside any cue" in build_plan(DOMAIN, path).notes[0]
