import csv
import json
from pathlib import Path

import pandas as pd
import polars as pl
import pytest

import anvil
from anvil.engine.limits import MAX_FILE_BYTES
from anvil.evaluation.matching import MIN_MATCH_SIMILARITY
from anvil.store.labels import Label
from tests.support.benchmarks import (
    FALSE_POSITIVE_MESSAGE,
    TRUE_POSITIVE_MESSAGE,
    make_case,
    make_diff,
    write_cases,
)


def get_confusion_counts(data):
    return anvil.experiment(data).totals().select("reviewer", "tp", "fp", "fn").rows()


@pytest.mark.parametrize("name", ["set.jsonl", "set.csv"])
def test_cases_survive_a_round_trip(name):
    also = {"description": "=SUM(A1); 空", "severity": "low", "also": [{"path": "x", "start": 2}]}
    two = make_case(1, group="007", defects=[*make_case(1)["defects"], also])
    data = anvil.Dataset([make_case(0), two, make_case(2, defects=[], exhaustive=False)])
    data.write(name)
    assert anvil.load_dataset(name).cases == data.cases


FORMULA = '=HYPERLINK("x"); 空'


@pytest.fixture
def imported_dataset():
    comments = [
        {"case": "case-0", "path": "m0.py", "line": 2, "message": text}
        for text in (FORMULA, FALSE_POSITIVE_MESSAGE)
    ]
    return anvil.Dataset([make_case(0)]).with_findings("t", comments)


def test_label_sheet_escapes_formulas_and_round_trips(imported_dataset):
    anvil.experiment(imported_dataset).write_labels("labels.csv")
    with Path("labels.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["description"] for row in rows] == [f"'{FORMULA}", FALSE_POSITIVE_MESSAGE]
    rows[0]["label"] = "Right"
    pd.DataFrame(rows).to_csv("labels.csv", sep=";", index=False)
    labelled = imported_dataset.with_labels("labels.csv")
    assert [label.description for label in labelled.labels] == [FORMULA]
    assert (get_confusion_counts(imported_dataset), get_confusion_counts(labelled)) == (
        [("t", 0, 2, 1)],
        [("t", 1, 1, 1)],
    )
    with pytest.raises(anvil.InputError, match="already exists"):
        anvil.experiment(imported_dataset).write_labels("labels.csv")


@pytest.mark.parametrize("name", ["labels.jsonl", "labels.csv"])
def test_labels_survive_a_round_trip(imported_dataset, name):
    labels = [
        Label(case="case-0", label="missed", description="-x", start=3),
        Label(case="case-0", finding="12e345678901", label="wrong", path="z"),
    ]
    anvil.experiment(imported_dataset.with_labels(labels)).write_labels(name)
    assert imported_dataset.with_labels(name).labels == labels


def test_frame_keeps_defect_lists_and_table_requires_description():
    cases = [make_case(0, group="g"), make_case(1, defects=[])]
    for frame in (pd.DataFrame(cases), pl.DataFrame(cases)):
        assert anvil.load_dataset(frame).cases == anvil.Dataset(cases).cases
    Path("set.csv").write_text("id,bug\na,It divides by zero.\n")
    with pytest.raises(anvil.InputError, match="no column holds description"):
        anvil.load_dataset("set.csv")


def test_csv_with_title_bom_semicolons_and_blank_rows_loads():
    Path("a.diff").write_text(make_diff("m0.py"))
    row = "case-0;a.diff;m0.py;9;An empty list divides by zero."
    rows = f"Our cases\r\n\r\nID;Input;File;Line;Description\r\n{row}\r\n;;;;\r\n"
    Path("set.CSV").write_text(rows, encoding="utf-8-sig", newline="")
    assert anvil.load_dataset("set.CSV").cases == anvil.Dataset([make_case(0)]).cases


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("cases.jsonl", "", "no cases"),
        ("cases.jsonl", '{"id": "a"}\n{"id": "a"}', "two cases"),
        ("cases.jsonl", '{"id": "a"}\n{"id": ', "line 2"),
        ("cases.jsonl", '{"id": 1, "group": "PR-1"}\n{"id": 2, "group": "pr-1"}', "one spelling"),
        ("cases.jsonl", '{"id": "a", "defect": []}', "Did you mean 'defects'"),
        ("cases.jsonl", '{"id": "a", "defects": [{"description": "d", "start": 5, "end": 2}]}', "end"),
        ("cases.jsonl", '{"id": "a", "input": "../elsewhere.diff"}', "outside"),
        ("variants.toml", '[a]\nmodels = ["cmd:anything"]', "may not choose"),
        ("variants.toml", '[a]\npacks = ["."]', "may not set packs"),
        ("variants.toml", '[a]\nprompts = ".."', "outside"),
        ("variants.toml", "[a]\npromts = 1", "Did you mean 'prompts'"),
        ("labels.csv", "case,label,finding\ncase-0,maybe,f", "line 2"),
        ("labels.csv", "case,label,description\ncase-O,missed,d", "Did you mean 'case-0'"),
        ("labels.jsonl", '{"case": "case-0", "lable": "right", "finding": "f"}', "Did you mean 'label'"),
    ],
)
def test_invalid_file_error_includes_a_hint(name, text, expected_message):
    (write_cases(Path("set"), [make_case(0)]) / name).write_text(text)
    with pytest.raises(anvil.InputError, match=expected_message):
        anvil.load_dataset("set")


def test_split_is_by_group_and_stable_as_cases_are_added():
    small, large = (
        anvil.Dataset([make_case(n, group=f"g{n // 2}") for n in range(size)]) for size in (40, 80)
    )
    work, held_out = small.split()
    assert len(work) + len(held_out) == 40 and not set(work.groups) & set(held_out.groups)
    assert set(large.split()[1].groups) & set(small.groups) == set(held_out.groups)


def test_sarif_jsonl_csv_and_frames_score_equally():
    directory = write_cases(Path("set"), [make_case(0), make_case(1)])
    rows = [
        ("m0.py", 9, TRUE_POSITIVE_MESSAGE),
        ("m1.py", 2, FALSE_POSITIVE_MESSAGE),
        ("m1.py", 500, TRUE_POSITIVE_MESSAGE),
    ]
    table = pd.DataFrame(rows, columns=["path", "line", "message"])
    results = [
        {
            "message": {"text": message},
            "locations": [
                {
                    "physicalLocation": {
                        "artifactLocation": {"uri": f"file:///ci/my%20job/{path}"},
                        "region": {"startLine": line},
                    }
                }
            ],
        }
        for path, line, message in rows
    ]
    results.append({**results[1], "suppressions": [{"kind": "inSource"}]})
    (findings := directory / "findings").mkdir()
    table.to_csv(findings / "csv.csv", index=False)
    table.to_json(findings / "lines.jsonl", orient="records", lines=True)
    (findings / "sarif.sarif").write_text(json.dumps({"runs": [{"results": results}]}))
    data = anvil.load_dataset(directory).with_findings("frame", table)
    assert get_confusion_counts(data) == [(name, 1, 1, 1) for name in ("csv", "lines", "sarif", "frame")]
    assert anvil.compare(data).leaderboard["anchor_rate"].to_list() == [pytest.approx(2 / 3)] * 4


@pytest.mark.parametrize(
    "log",
    [
        [{"path": "m1.py", "start_line": 8, "line": 9, "side": "RIGHT", "body": TRUE_POSITIVE_MESSAGE}],
        [
            {
                "filename": "/ci/m1.py",
                "location": {"row": 8},
                "end_location": {"row": 9},
                "message": TRUE_POSITIVE_MESSAGE,
            }
        ],
        [
            {
                "File": "C:\\ci\\m1.py",
                "Line": 8,
                "endLine": 9,
                "level": "Major",
                "comment": TRUE_POSITIVE_MESSAGE,
                "rule": None,
            }
        ],
        {
            "results": [
                {
                    "path": "./m1.py",
                    "start": {"line": 8},
                    "end": {"line": 9},
                    "extra": {"message": TRUE_POSITIVE_MESSAGE},
                }
            ]
        },
        {
            "findings": [
                {
                    "path": "m1.py",
                    "anchor": {"start": 8, "end": 9},
                    "message": TRUE_POSITIVE_MESSAGE,
                    "disposition": disposition,
                }
                for disposition in ("kept", "dropped")
            ]
        },
    ],
    ids=["github", "ruff", "windows", "semgrep", "anvil"],
)
@pytest.mark.parametrize("inputs", [{}, {"input": None}], ids=["with inputs", "without"])
def test_imported_json_preserves_locations(log, inputs):
    Path("tool.json").write_text(json.dumps(log))
    data = anvil.Dataset([make_case(0, **inputs), make_case(1, **inputs)]).with_findings("tool", "tool.json")
    findings = anvil.experiment(data).findings.select("case", "path", "start", "end", "right")
    assert findings.rows() == [("case-1", "m1.py", 8, 9, True)]


def test_unrelated_finding_on_defect_lines_does_not_match():
    other = "A generator has no length, so pass a list that may be empty or not."
    comments = [
        {"path": "m0.py", "line": 9, "message": text} for text in ("An empty list divides by 0.", other)
    ]
    findings = anvil.experiment(anvil.Dataset([make_case(0)]).with_findings("t", comments)).findings
    assert findings["right"].to_list() == [True, False] and findings["fit"].min() > MIN_MATCH_SIMILARITY


def test_findings_without_a_matching_case_are_rejected():
    data = anvil.Dataset([make_case(0), make_case(1)])
    for row, expected_message in [({"path": "z.py"}, "which case"), ({"case": "case-7"}, "no case 'case-7'")]:
        with pytest.raises(anvil.InputError, match=expected_message):
            data.with_findings("tool", [{"message": "m", **row}])


def test_matching_finds_the_most_defects_one_to_one():
    defects = [
        {"description": "The lock leaks on error."},
        {"description": "The lock leaks on a timeout error."},
    ]
    comments = [
        {"message": "Lock leaks on error or timeout."},
        {"message": "The lock leaks on timeout errors."},
    ]
    assert get_confusion_counts(
        anvil.Dataset([{"id": "a", "defects": defects}]).with_findings("t", comments)
    ) == [("t", 2, 0, 0)]


def test_oversized_jsonl_is_rejected_without_reading():
    with open("cases.jsonl", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(anvil.InputError, match="512 MiB"):
        anvil.load_dataset("cases.jsonl")
