"""The checks of the specification packs, on generated inputs with and without injected defects."""

import json

import pytest

import anvil
from anvil.engine.errors import InputError
from anvil.packs.evidence import Toolbox
from tests.support.inputs import build_plan
from tests.support.spec_inputs import (
    build_coverage_payload,
    build_design_payload,
    build_docs_payload,
    build_experiments_payload,
    build_operator_payload,
    generate_names,
    get_check_findings,
    get_violated_rules,
)

PAYLOAD_BUILDERS = {
    "tech-doc": build_docs_payload,
    "algo-model": build_experiments_payload,
    "tech-test": build_coverage_payload,
    "operator-design": build_operator_payload,
    "ui-visual": build_design_payload,
}
COVERAGE_KEYS = ("coverage", "files", "src/订单.py")
# (domain, key path, new value, expected rule, expected part of the message)
DEFECTS = [
    ("tech-doc", ("api", 2, "signature"), "f(path, attempts=2) -> str", "signature-drift", "retries"),
    ("tech-doc", ("api", 2, "signature"), "f(path, retries=5) -> str", "signature-drift", "is 5, not 2"),
    ("tech-doc", ("api", 2, "signature"), "f(path, mode, retries=2)", "signature-drift", "mode is required"),
    ("tech-doc", ("api", 2, "signature"), "f(path, retries=2) -> int", "signature-drift", "returns int"),
    ("tech-doc", ("documents", 0, "sections", 2, "text"), "See [x](#gone).", "broken-link", "#gone"),
    ("algo-model", ("experiments", 5, "baseline"), None, "missing-baseline", "has no baseline"),
    ("algo-model", ("experiments", 4, "status"), "KILLED", "missing-baseline", "no results"),
    ("algo-model", ("experiments", 5, "metrics", 0, "name"), "chrf", "missing-baseline", "has no chrf"),
    ("algo-model", ("experiments", 5, "dataset", "test"), "other", "unlike-splits", "tested on other"),
    ("algo-model", ("experiments", 5, "dataset", "splitsHash"), "x", "unlike-splits", "hash x"),
    ("algo-model", ("experiments", 5, "dataset", "valid"), "e", "split-reuse", "validation"),
    ("algo-model", ("experiments", 5, "metrics", 0, "ci"), [4.5, 6], "gain-within-interval", "bleu"),
    ("algo-model", ("experiments", 5, "metrics", 1, "ci"), [0, 2], "gain-within-interval", "val_loss"),
    ("tech-test", (*COVERAGE_KEYS, "lines", "3"), 0, "uncovered-line", "line 3"),
    ("tech-test", (*COVERAGE_KEYS, "branches", "4", 1), 0, "uncovered-branch", "Branch 1 of line 4"),
    ("tech-test", ("cases", 1, "assertions", 1, "kind"), "snapshot", "weak-assertion", "snapshot"),
    ("tech-test", ("cases", 1, "assertions"), [], "weak-assertion", "asserts nothing"),
    ("operator-design", ("tests", 3, "tolerance"), None, "missing-tolerance", "昇腾"),
    ("operator-design", ("tests", 3, "tolerance"), {}, "missing-tolerance", "昇腾"),
    ("operator-design", ("tests", 3, "asserted"), False, "missing-tolerance", "not asserted"),
    ("operator-design", ("tests", 3, "dtype"), "fp32", "untested-form", "fp16"),
    ("operator-design", ("tests", 3, "skipped"), True, "untested-form", "skipped"),
    ("ui-visual", ("layers", 2, "props", "borderColor"), "#FFF", "hard-coded-value", "color/paper"),
    ("ui-visual", ("layers", 2, "props", "border-color"), "#fefefe", "off-scale-value", "color/paper"),
    ("ui-visual", ("layers", 2, "props", "margin"), "8px 16px", "hard-coded-value", "and spacing/m"),
    ("ui-visual", ("layers", 2, "props", "gap"), 9, "off-scale-value", "spacing/s"),
    ("ui-visual", ("layers", 2, "tokenRefs", "padding"), "spacing/xl", "bad-token-reference", "spacing/xl"),
    ("ui-visual", ("layers", 6, "props", "opacity"), "30%", "low-contrast", "below the 4.5:1"),
    ("ui-visual", ("tokens", "spacing", "s", "value"), "{spacing.gone}", "broken-token", "spacing.gone"),
]
HARMLESS = [
    ("tech-doc", ("api", 2, "signature"), "f(path, retries=2.0, *, verbose=False) -> str"),
    ("algo-model", ("experiments", 5, "metrics", 0), {"name": "bleu", "value": 4.4, "ci": [4, 5]}),
    ("algo-model", ("experiments", 5, "metrics", 0, "value"), float("nan")),
    ("algo-model", ("experiments", 5, "dataset"), {"train": "more", "test": "e", "splitsHash": "x"}),
    ("tech-test", ("cases", 1, "assertions"), None),
    ("operator-design", ("tests", 3, "tolerance"), {"atol": 0}),
    ("ui-visual", ("layers", 2, "props", "gap"), "{spacing.s}"),
    ("ui-visual", ("layers", 2, "props", "gap"), "var(--spacing-s)"),
    ("ui-visual", ("layers", 2, "props", "content"), "white"),
    ("ui-visual", ("layers", 2, "props", "opacity"), 0),
]


def build_mutated_payload(domain, key_path, value, seed=0):
    payload = record = PAYLOAD_BUILDERS[domain](seed)
    for key in key_path[:-1]:
        record = record[key]
    record[key_path[-1]] = value
    return payload


@pytest.mark.parametrize("domain", PAYLOAD_BUILDERS)
@pytest.mark.parametrize("seed", range(3))
def test_clean_input_has_no_findings(domain, seed):
    assert get_violated_rules(domain, PAYLOAD_BUILDERS[domain](seed)) == []


@pytest.mark.parametrize(("seed", "defect"), list(enumerate(DEFECTS)))
def test_injected_defect_is_the_only_finding(seed, defect):
    domain, key_path, value, rule, expected_text = defect
    payload = build_mutated_payload(domain, key_path, value, seed)
    (finding,) = get_check_findings(domain, payload)
    assert finding.rule == rule
    assert expected_text in finding.message


@pytest.mark.parametrize(("domain", "key_path", "value"), HARMLESS)
def test_harmless_mutation_has_no_findings(domain, key_path, value):
    assert get_violated_rules(domain, build_mutated_payload(domain, key_path, value)) == []


@pytest.mark.parametrize("defect", DEFECTS[::3])
def test_the_probe_passes_on_generated_input(defect, cli, tmp_path):
    domain, key_path, value, *_ = defect
    (tmp_path / "input.json").write_text(json.dumps(build_mutated_payload(domain, key_path, value)))
    rows = cli("probe", "--domain", domain, "--input", tmp_path / "input.json", "--format", "json").json
    assert all(row["false_anchors"] == 0 < row["negatives"] for row in rows)
    assert all(row["anchored"] == row["positives"] > 0 for row in rows if row["mode"] != "M1")


def test_second_gap_on_a_line_has_no_quotable_text():
    payload = build_mutated_payload("tech-test", (*COVERAGE_KEYS, "branches", "6"), [0, 0])
    first, second = anvil.plan(input=payload, domain="tech-test").candidates
    assert "record(" in first.text
    assert (second.title, second.text) == ("Never taken: Branch 1 of line 6", "")


def build_section_payload(text, signature="send(to, body, *, retries=3) -> bool"):
    page = {"path": "a.md", "sections": [{"anchor": "usage", "text": text}]}
    return {"documents": [page], "api": [{"name": "send", "signature": signature}]}


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("Call `send(a, b, 5)`.", "at most 2"),
        ("Call `send(a)`.", "body is required"),
        ("Call `send(body, to)`.", "the order is to, body"),
        ("### send(to, text)", "no parameter text"),
        ("Signature: `send(to, body, retries=5)`", "is 3, not 5"),
        ("Signature: `send(body, to)`", "the order is to, body"),
        ("Signature: `send(to, body=None)`", "body is required"),
        ("```python\nsend(\n    to='a',  # or b, c)\n)\n```", "body is required"),
        ("```python\nprint(send(a, b, tries=1))\n```", "named tries"),
    ],
)
def test_mention_that_differs_from_signature_is_reported(text, expected_text):
    (finding,) = get_check_findings("tech-doc", build_section_payload(text))
    assert expected_text in finding.message


@pytest.mark.parametrize(
    "text",
    [
        "`send()` and `send(...)` and `send(retries=9)`, but also `socket.send(a, b, c)`.",
        "```python\nsend('a, b, c', [1, 2, (3, 4)], retries=9)\n```",
        "```python\nsend(*pair, **options)\n# send(a)\nprint('send(a)')\n```",
        "```python\ndef send(message):\n    pass\nsend(1)\n```",
        "```pycon\n>>> send(a, b)\nTraceback:\n    send(a)\n```",
        "```python\nsend(lambda a, b, c: a, body=lambda x, y: x)\n```",
        "```sh\nsend(a)\n```",
        "[out](https://example.com/x.md), [up](../x.md), [unknown](b.md) and `[code](#gone)`",
    ],
)
def test_valid_mention_has_no_findings(text):
    assert get_violated_rules("tech-doc", build_section_payload(text)) == []


def build_text_layer_payload(props, page_background="#ffffff", **parent):
    page = {"id": "page", "props": {"background": page_background}}
    card = {"id": "card", "parent": "page", "props": parent}
    return {"layers": [page, card, {"id": "text", "type": "text", "parent": "card", "props": props}]}


@pytest.mark.parametrize(
    ("payload", "expected_text"),
    [
        (
            build_text_layer_payload({"color": "#777"}),
            "4.47:1",
        ),  # The lightest grey that passes on white is #767676.
        (build_text_layer_payload({"color": "#767676"}), None),
        (build_text_layer_payload({"color": "#777", "fontSize": "1.5rem"}), None),
        (build_text_layer_payload({"color": "#777", "fontSize": 19, "fontWeight": "bold"}), None),
        (build_text_layer_payload({"color": "#777", "fontSize": 19}), "4.47:1"),
        (build_text_layer_payload({"color": "rgb(0 0 0 / 40%)"}), "#999999 on #ffffff"),
        (build_text_layer_payload({"color": "white"}, background="#00000066"), "#ffffff on #999999"),
        (build_text_layer_payload({"color": "white"}, background="black", opacity=0.4), "#ffffff on #999999"),
        (build_text_layer_payload({"color": "black", "opacity": 0.5}, opacity=0.8), "#999999 on #ffffff"),
        (build_text_layer_payload({"color": "white"}, background="linear-gradient(black, navy)"), None),
        (build_text_layer_payload({"color": "white"}, page_background="#ffffff80"), None),
        (build_text_layer_payload({"color": "#ccc", "state": "disabled"}), None),
    ],
)
def test_contrast_uses_composited_colours(payload, expected_text):
    findings = get_check_findings("ui-visual", payload)
    assert [expected_text in finding.message for finding in findings] == ([True] if expected_text else [])


def test_ten_thousand_aliases_in_a_loop_are_one_short_finding():
    payload = build_design_payload(0, 10_000)
    first, *_, last = list(payload["tokens"]["color"])[1:]
    assert get_violated_rules("ui-visual", payload) == []
    payload["tokens"]["color"][first]["value"] = f"{{color.{last}}}"
    (finding,) = get_check_findings("ui-visual", payload)
    assert "loop" in finding.message
    assert len(finding.message) < 500


def test_deeply_nested_calls_do_not_overflow():
    assert (
        get_violated_rules(
            "tech-doc", build_section_payload("```\n" + "send(a, " * 10_000 + "b" + ")" * 10_000 + "\n```")
        )
        == []
    )


@pytest.mark.parametrize(
    ("domain", "payload", "expected_text"),
    [
        ("algo-model", {"experiments": [{"id": "a"}, {"id": "a"}]}, "same id"),
        ("algo-model", {"experiments": [{"id": "a", "metrics": [{"name": "m", "ci": [2, 1]}]}]}, "low, high"),
        ("ui-visual", {"layers": [{"id": "a", "parent": "b"}, {"id": "b", "parent": "a"}]}, "loop"),
        (
            "operator-design",
            {
                "operators": [
                    {
                        "name": "f",
                        **dict.fromkeys(("backends", "dtypes", "shapeBranches"), generate_names(0, 101)),
                    }
                ]
            },
            "more than 1,000,000 forms",
        ),
        ("tech-test", {"coverage": {"files": {"a.py": {"lines": {"x": 1}}}}}, "lines"),
        (
            "operator-design",
            {
                "operators": [{"name": "f", "signature": s} for s in ("f(a)", "f(b)")],
                "tests": [{"operator": "f"}],
            },
            "overloaded",
        ),
    ],
)
def test_invalid_input_error_names_the_cause(domain, payload, expected_text):
    with pytest.raises(InputError, match=expected_text):
        anvil.plan(input=payload, domain=domain)


@pytest.mark.parametrize(
    ("domain", "payload", "tool", "arguments", "expected_text"),
    [
        ("tech-doc", build_section_payload("Text."), "signature", {"name": "sen"}, "send: send(to, body"),
        (
            "algo-model",
            build_experiments_payload(0),
            "results",
            {"metric": "bleu"},
            "bleu = 5.5, interval [5.25, 5.75]",
        ),
        (
            "tech-test",
            build_mutated_payload("tech-test", (*COVERAGE_KEYS, "lines", "3"), 0),
            "hits",
            {"path": "src/订单.py", "start": 6},
            "6: 2, branches [1, 1]",
        ),
        ("ui-visual", build_design_payload(0), "tokens", {"text": "1REM"}, "spacing/m: 1rem"),
        (
            "ui-visual",
            build_design_payload(0),
            "contrast_ratio",
            {"text": "#777", "background": "color.paper"},
            "4.47:1",
        ),
    ],
)
def test_an_evidence_tool_answers_from_the_input(domain, payload, tool, arguments, expected_text):
    assert expected_text in Toolbox(build_plan(domain, payload).subject).call_tool(tool, arguments).items[-1]


def test_secret_path_content_is_removed_from_payload():
    lines = ["first", *["filler"] * 20, "distant"]
    coverage = {"coverage": {"files": {".env": {"lines": {"1": 0}}}}, "source": {".env": {"lines": lines}}}
    page = {
        "documents": [
            {"path": ".ssh/notes.md", "sections": [{"anchor": "a", "line": 1, "text": "x\ndistant"}]}
        ]
    }
    for domain, payload in (("tech-test", coverage), ("tech-doc", page)):
        plan = anvil.plan(input=payload, domain=domain)
        assert set(plan.excluded.values()) == {"secret"}
        assert "distant" not in json.dumps(plan.payload)


@pytest.mark.parametrize(
    ("name", "better"),
    [
        *((name, 0.81) for name in ("sentiment_accuracy", "glossary_recall", "uptime")),
        *((name, 0.79) for name in ("logloss", "valLossEma", "runtime", "TRAIN_TIME_S")),
    ],
)
def test_metric_direction_is_inferred_from_whole_words(name, better):
    def get_rules_for_value(value):
        metric = {"name": name, "value": value, "ci": [0.7, 0.9]}
        run = {"id": "a", "metrics": [metric], "baseline": {"metrics": [{"name": name, "value": 0.8}]}}
        return [finding.rule for finding in get_check_findings("algo-model", {"experiments": [run]})]

    assert (get_rules_for_value(better), get_rules_for_value(1.6 - better)) == (["gain-within-interval"], [])
