"""The checks of code-review, backend-engineering and frontend-engineering, on defective and clean diffs."""

from random import Random

import pytest

import anvil
from tests.support.packs import load_fixture_payload, make_diff
from tests.support.repos import build_new_files_diff

BACKEND, FRONTEND = "backend-engineering", "frontend-engineering"


def get_check_findings(domain="code-review", **payload):
    run = anvil.review(input=payload, domain=domain, model="checks")
    assert run.status == "complete"
    assert run.kept == list(run.findings)
    return run.kept


@pytest.mark.parametrize(
    ("path", "rule", "defect", "negatives"),
    [
        ("a.md", "conflict-markers", "<<<<<<< HEAD", ["=======", "Git writes `<<<<<<< HEAD` here."]),
        ("a.py", "debugger-stops", "    breakpoint()", ["# breakpoint()", "set_breakpoint()"]),
        ("a.ts", "debugger-stops", "  debugger;", ["// debugger;", "debugger.attach();"]),
        ("a.py", "python", "except KeyError or TypeError:", ["except (KeyError, TypeError):"]),
        ("a.py", "python", 'assert (n > 0, "empty")', ['assert (n > 0), "empty"', 'assert (a, "b") == c']),
        ("a.py", "python", "raise NotImplemented", ["raise NotImplementedError", "return NotImplemented"]),
        ("a.py", "python", 'if mode is "fast":', ["if mode is None:", 'if text == "it is ":']),
        ("a.js", "javascript", "if (ratio === NaN) {", ["// if (ratio === NaN) {", "if (x === NaNs) {"]),
        ("a.c", "c-cpp", "  gets(line);", ["  fgets(line, 80, stdin);", "  /* gets(line) */"]),
        (
            "a.sql",
            "sql",
            "DELETE FROM t WHERE owner = NULL;",
            ["UPDATE t SET a = NULL;", "-- where a = null"],
        ),
        ("a.test.ts", "tests", 'it.only("adds", () => {', ['it("adds only", () => {']),
        (
            ".github/workflows/ci.yml",
            "ci-workflows",
            '  - run: echo "${{ github.event.issue.title }}"',
            ["    TITLE: ${{ github.event.issue.title }}", "  - run: echo ${{ github.sha }}"],
        ),
    ],
)
def test_rule_pattern_matches_defect_but_not_similar_lines(path, rule, defect, negatives):
    (finding,) = get_check_findings(diff=build_new_files_diff({path: "\n".join([*negatives, defect])}))
    assert (finding.rule, finding.anchor.start) == (rule, len(negatives) + 1)
    assert get_check_findings(diff=make_diff(path, f"{defect}\nold\n", f"{defect}\nnew\n")) == []


def test_committed_secret_is_reported_and_masked():
    token, delimiter = "ghp_" + "a1B2" * 9, "-----{} RSA " + "PRIVATE KEY-----"
    block = "\n".join(
        ["KEY = '''" + delimiter.format("BEGIN"), "Qk9" * 21 + "A", delimiter.format("END") + "'''"]
    )
    source = f'GITHUB_TOKEN = "{token}"\nOTHER_TOKEN = os.environ["OTHER_TOKEN"]\n{block}'
    findings = get_check_findings(diff=build_new_files_diff({"app/settings.py": source}))
    assert [(f.rule, f.anchor.start) for f in findings] == [("exposed-secrets", 1), ("exposed-secrets", 3)]
    assert token not in str(findings)
    assert (
        get_check_findings(
            diff=build_new_files_diff({"tests/test_settings.py": source, "docs/setup.txt": source})
        )
        == []
    )


def test_bundle_includes_only_rules_for_its_languages():
    def get_rule_names(*paths):
        (bundle,) = anvil.plan(input=build_new_files_diff(dict.fromkeys(paths, "text"))).bundles
        assert sum(len(rule.text) for rule in bundle.rules) < 6000
        return {rule.name for rule in bundle.rules}

    assert get_rule_names("docs/guide.md") == {"docs", "conflict-markers"}
    assert get_rule_names("a.go") - get_rule_names("a.py") == {"go"}
    assert {"python", "tests", "sql", "javascript"} < get_rule_names(
        "tests/test_a.py", "b.sql", "c.ts", "d.md"
    )


@pytest.mark.parametrize(
    ("locator", "quote", "tier"),
    [
        ({"start": 3}, "again()", "declared-locator"),
        ({"startLine": 1, "endLine": 2, "hunkIndex": 0}, "between()", "declared-locator"),
        ({"startLine": 1}, "between()", "locator-mismatch"),
        ({"startLine": 2, "endLine": 3}, "again()\nbetween()", "locator-mismatch"),
        ({"startLine": 2, "hunkIndex": 1}, "between()", "locator-mismatch"),
        ({"startLine": 2, "side": "old"}, "between()", "locator-mismatch"),
        ({"startLine": "two"}, "between()", "locator-mismatch"),
        ({"startLine": 2}, "elsewhere()", "no-match"),
        ({"startLine": 2}, None, "no-excerpt"),
        ({"fact": "cycle"}, "between()", "kind-mismatch"),
    ],
)
def test_line_range_locator_must_contain_the_quote(locator, quote, tier):
    claim = {"path": "a.py", "locator": locator, "quote": quote}
    (anchor,) = anvil.anchor(
        input=build_new_files_diff({"a.py": "again()\nbetween()\nagain()"}), findings=[claim]
    )
    assert anchor.tier == tier


def build_proto_source(messages):
    bodies = (
        f"message {name} {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
        for name, lines in messages.items()
    )
    return 'syntax = "proto3";\n\n' + "\n".join(bodies)


@pytest.mark.parametrize("seed", range(4))
def test_removed_proto_field_is_reported_with_its_service(repo, seed):
    random, path = Random(seed), "api/账单/v1/billing.proto"
    types = ["string", "repeated int64", "map<string, Money>", "optional billing.Money"]
    before = {f"M{m}": [f"{random.choice(types)} f{n} = {n};" for n in range(1, 15)] for m in range(4)}
    name, index = random.choice(list(before)), random.randrange(14)
    field, others = before[name][index], before[name][:index] + before[name][index + 1 :]
    repo.commit({path: build_proto_source(before)})

    def review_with_fields(lines):
        repo.write({path: build_proto_source({k: v for k, v in {**before, name: lines}.items() if v})})
        services = {"api/**": "gateway", "api/账单/**": "billing-svc"}
        return get_check_findings(BACKEND, diff=repo.git("diff"), serviceMap=services)

    for defect in (others, [*others, f"// {field}"], [*others, field.replace(f"= {index + 1}", "= 90")]):
        (finding,) = review_with_fields(defect)
        assert f"{name}.f{index + 1} = {index + 1}` of the service billing-svc" in finding.message
        assert (finding.anchor.side, build_proto_source(before).split("\n")[finding.anchor.start - 1]) == (
            "old",
            f"  {field}",
        )
    reserved, renamed = f"reserved 40, {index + 1} to {index + 1};", field.replace(" f", " g")
    for negative in ([reserved, *others], [*others, field], [*others, renamed], []):
        assert review_with_fields(negative) == []


@pytest.mark.parametrize(
    ("new", "rules"), [("sint32", ["proto-field-retyped"]), ("uint64", []), ("Kind", [])]
)
def test_retyped_field_is_reported_only_if_encoding_changes(new, rules):
    before, after = (build_proto_source({"M": [f"{type} count = 1;"]}) for type in ("int32", new))
    assert [
        finding.rule for finding in get_check_findings(BACKEND, diff=make_diff("m.proto", before, after))
    ] == rules


def test_a_number_reserved_in_a_nested_message_does_not_cover_its_parent():
    before = build_proto_source({"M": ["string a = 1;", "message Inner {", "  string b = 2;", "}"]})
    after = build_proto_source({"M": ["message Inner {", "  reserved 1;", "  string b = 2;", "}"]})
    assert [
        f.anchor.locator["field"]
        for f in get_check_findings(BACKEND, diff=make_diff("m.proto", before, after))
    ] == ["a"]


def test_hunks_of_one_service_share_a_bundle():
    files = {f"{directory}/{name}.go": "x" * 300 for directory in ("a", "b", "c") for name in ("one", "two")}
    payload = {
        "diff": build_new_files_diff(files),
        "serviceMap": {"a/**": "orders", "c/**": "orders", "b/**": "stock"},
    }
    plan = anvil.plan(input=payload, domain=BACKEND, bundle_chars=1700)
    assert sorted(sorted({path[0] for path in bundle.paths}) for bundle in plan.bundles) == [
        ["a", "c"],
        ["b"],
    ]
    assert "service orders" in "".join(plan.build_review_prompt(bundle).user for bundle in plan.bundles)


def test_over_budget_bundle_is_reported_at_file_that_imports_a_package():
    files = {
        "dist/a.js": 'import x from "x";',
        "a.ts": 'import b from "./b";',
        "c.ts": 'import d3 from "d3";',
    }
    payload = {"diff": build_new_files_diff(files), "bundleReport": {"main": 300_001, "lazy": 900_000}}
    (finding,) = get_check_findings(FRONTEND, **payload, bundleBudgets={"main": 300_000})
    assert (finding.path, finding.anchor.locator["bytes"]) == ("c.ts", 300_001)
    assert (
        get_check_findings(FRONTEND, **payload, bundleBudgets={"main": 300_001})
        == get_check_findings(FRONTEND, **payload)
        == []
    )
    with pytest.raises(anvil.InputError, match="Did you mean 'main'"):
        get_check_findings(FRONTEND, **payload, bundleBudgets={"mian": 1})


def test_css_only_change_has_no_rendering_rules():
    def get_render_rule_names(fixture):
        (bundle,) = anvil.plan(input=load_fixture_payload(FRONTEND, fixture), domain=FRONTEND).bundles
        return [rule.name for rule in bundle.rules if rule.name.startswith("render-")]

    assert get_render_rule_names("happy-path")
    assert get_render_rule_names("css-only-change") == []
