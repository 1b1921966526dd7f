"""Trackers' and MLflow's exports, through `--input` and `input=`."""

import json
import re

import openpyxl
import pandas as pd
import polars as pl
import pytest

import anvil
from anvil.engine.limits import MAX_FILE_BYTES
from tests.support.inputs import build_plan, get_rules_and_paths, read_payload, write_input_file

JIRA = """\
Summary,Issue key,Issue id,Issue Type,Status,Status Category,Resolution,Assignee,Created,Original estimate,\
Inward issue link (Blocks),Inward issue link (Blocks),Outward issue link (Blocks),Outward issue link (Test),\
Parent,Description,Comment
Checkout,SHOP-1,10001,Epic,To Do,To Do,,,02/Jan/26 9:00 AM,,,,,,,,
Cart,SHOP-2,10002,Story,Live,Done,Done,p1,02/Jan/26 9:00 AM,57600,,,,,10001,"Keeps items,
even offline",staff note
Payment,SHOP-3,10003,Story,To Do,To Do,,p2,03/Jan/26 9:00 AM,,SHOP-2,SHOP-4,SHOP-4,,10001,,
Receipt,SHOP-4,10004,Sub-task,To Do,To Do,,p2,03/Jan/26 9:00 AM,,,,,,10003,,
Cart survives a restart,SHOP-5,10005,Test,Closed,Done,Duplicate,p3,04/Jan/26 9:00 AM,,,,,SHOP-2,,,
"""
SEARCH_RUNS = """\
,run_id,experiment_id,status,start_time,metrics.auc,metrics.auc_ci_low,metrics.auc_ci_high,params.lr,\
params.seed,params.test_data,tags.mlflow.runName,tags.baseline
0,1e5,1,FINISHED,2026-01-02,0.81,0.79,0.83,1e-3,7,te1,new,
1,0b2,1,FINISHED,2026-01-01,0.8,,,0.01,7,te1,old,true
2,c3,1,KILLED,2026-01-01,0.2,,,0.1,7,te1,lost,
"""


def test_jira_export_is_read_as_tasks():
    data = read_payload("project-management", write_input_file("Jira.csv", JIRA))
    tasks = {task["id"]: task for task in data["tasks"]}
    assert tasks["SHOP-2"]["estimateDays"] == 2
    assert [tasks[id]["dependsOn"] for id in ("SHOP-3", "SHOP-4")] == [["SHOP-2", "SHOP-4"], ["SHOP-3"]]
    assert [rule for rule, _ in get_rules_and_paths("project-management", "Jira.csv")] == ["dependency-cycle"]


def test_resaved_jira_export_gives_the_same_payload():
    resaved = re.sub(r"\b\d{5}\b", r"\g<0>.0", JIRA).replace("(Blocks)", "（Blocks）")
    assert read_payload("project-management", write_input_file("a.csv", resaved)) == read_payload(
        "project-management", write_input_file("b.csv", JIRA)
    )


def test_jira_feedback_excludes_staff_comments():
    plan = build_plan("user-feedback", write_input_file("Jira.csv", JIRA))
    assert plan.subject.documents["feedback/SHOP-2"].text == "Cart\nKeeps items,\neven offline"
    assert plan.excluded == {"feedback/SHOP-5": "deleted"}
    assert get_rules_and_paths("user-feedback", "Jira.csv") == [
        ("unclosed", f"feedback/SHOP-{n}") for n in (1, 3, 4)
    ]


def test_jira_export_is_read_as_plans_and_as_trace():
    data = read_payload("product-planning", write_input_file("Jira.csv", JIRA))
    assert [requirement["id"] for requirement in data["requirements"]] == ["SHOP-1"]
    assert {plan["id"]: plan["serves"] for plan in data["plans"]} == {
        f"SHOP-{n}": ["SHOP-1"] for n in (2, 3, 4)
    }
    trace = read_payload("requirement-alignment", "Jira.csv")
    assert [node["type"] for node in trace["nodes"]] == [*["requirement"] * 3, "implementation", "case"]
    assert {"from": "SHOP-5", "to": "SHOP-2", "kind": "test"} in trace["edges"]


def test_missing_metric_is_reported_only_if_table_has_metric_column():
    assert [
        rule for rule, _ in get_rules_and_paths("product-planning", write_input_file("Jira.csv", JIRA))
    ] == ["circular-plans"]
    plan = build_plan("product-planning", "Jira.csv")
    assert "--column metric=HEADER" in " ".join(plan.notes)
    assert "metric" not in plan.subject.documents["plan/SHOP-3"].text
    table = write_input_file("t.csv", "id,type,parent,KPI\nN,Epic,,\nP,Story,N,\n")
    assert get_rules_and_paths("product-planning", table) == [("incomplete-metric", "plan/P")]


def test_github_projects_tsv_and_cli_json_are_read():
    url = "https://github.com/acme/shop/issues/"
    tsv = (
        f"Title\tURL\tStatus\tBlocked by\nA\t{url}1\tTodo\t\nB\t{url}2\tTodo\t#1 #9\nDraft\t\tTodo\t{url}2\n"
    )
    tasks = read_payload("project-management", write_input_file("view.tsv", tsv))["tasks"]
    dependencies = {task["id"]: task.get("dependsOn") for task in tasks}
    assert dependencies == {"shop#1": None, "shop#2": ["shop#1", "9"], "Draft": ["shop#2"]}
    issues = [
        {"id": "I_a", "number": 1, "title": "Slow", "body": "Very", "state": "OPEN", "labels": []},
        {"id": "I_b", "number": 2, "title": "Buy", "body": "", "state": "OPEN", "labels": [{"name": "spam"}]},
    ]
    for input in (pd.json_normalize(issues), write_input_file("issues.json", json.dumps(issues))):
        assert get_rules_and_paths("user-feedback", input) == [("unclosed", "feedback/1")]


def test_float_formatted_ids_resolve_as_links():
    pd.DataFrame({"id": [1, 2], "depends_on": [None, 1]}).to_csv("t.csv")
    assert read_payload("project-management", "t.csv")["tasks"][1]["dependsOn"] == ["1"]


def test_two_files_or_two_sheets_make_one_input(cli):
    requirements = [["ID", "Title"], ["N-1", "Faster export"], ["N-2", "Audit log"]]
    plans = [
        ["ID", "Erfüllt", "Metric", "Baseline", "Target", "Window"],
        ["P-1", "N-1", "p95", "600", "60", "30d"],
    ]
    book = openpyxl.Workbook()
    for name, rows in (("needs", requirements), ("plans", plans)):
        write_input_file(f"{name}.csv", "\n".join(map(";".join, rows)))
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("both.xlsx")
    common = ("review", "--domain", "product-planning", "--format", "json", "--column")
    for inputs in (("--input", "needs.csv", "--input", "plans.csv"), ("--input", "both.xlsx")):
        [finding] = cli(*common, "serves=Erfüllt", *inputs).json["findings"]
        assert finding["anchor"]["path"] == "requirement/N-2"
        misspelt = cli(*common, "serves=Erfult", *inputs)
        assert misspelt.status == 2 and "Did you mean 'Erfüllt'" in misspelt.err


def test_milestone_and_risk_rows_are_separated_from_tasks():
    table = (
        "id,type,title,milestone,due,trigger\nM,Milestone,Beta,,Q3,\nR,Risk,Late,,,No reply\n"
        "a,Task,,Beta,,\nb,Task,,1.0,,\n"
    )
    data = read_payload("project-management", write_input_file("t.csv", table))
    assert data["milestones"] == [
        {"id": "M", "title": "Beta", "due": "Q3", "tasks": ["a"]},
        {"id": "1.0", "tasks": ["b"]},
    ]
    assert data["risks"] == [{"id": "R", "title": "Late", "trigger": "No reply"}]


def test_closed_column_accepts_boolean_or_date():
    table = 'id,feedback,closed,reason\na,Slow,yes,Fixed\nb,Slow,no,\nc,Slow,"Jan 2, 2026",Fixed\n'
    assert get_rules_and_paths("user-feedback", write_input_file("t.csv", table)) == [
        ("unclosed", "feedback/b")
    ]


def test_a_matrix_and_a_list_of_links_give_one_trace():
    matrix = read_payload(
        "requirement-alignment", write_input_file("m.csv", 'Req ID,Test Case ID\nR-1,"T-1, T-2"\nR-2,\n')
    )
    nodes = write_input_file("n.csv", "id,type\nR-1,Requirement\nT-1,Test\nT-2,Test case\nR-2,requirement\n")
    assert (
        read_payload(
            "requirement-alignment", [nodes, write_input_file("e.csv", "from,to\nR-1,T-1\nR-1,T-2\n")]
        )
        == matrix
    )
    assert len(matrix["edges"]) == 2


def test_missing_dependency_column_adds_a_note():
    [note] = build_plan("project-management", write_input_file("t.csv", "id,Waits\na,b\nb,a\n")).notes
    assert "--column dependsOn=HEADER" in note
    assert (
        get_rules_and_paths("project-management", "t.csv", columns={"depends_on": "Waits"})[0][0]
        == "dependency-cycle"
    )


def test_mlflow_search_runs_export_is_read():
    new, old, _ = read_payload("algo-model", write_input_file("runs.csv", SEARCH_RUNS))["experiments"]
    assert new["metrics"] == [{"name": "auc", "value": 0.81, "ci": [0.79, 0.83]}]
    assert (new["id"], new["hyperparams"], new["baseline"]) == ("1e5", {"lr": "0.001"}, {"id": old["id"]})
    for input in ("runs.csv", pd.read_csv("runs.csv")):
        assert get_rules_and_paths("algo-model", input) == [("gain-within-interval", "experiment/1e5")]


def test_a_finding_names_a_run_whose_id_is_a_hash():
    table = f"run_id,tags.mlflow.runName,metrics.auc\n{'5e' * 16},wide net,0.8\n"
    [finding] = anvil.review(domain="algo-model", input=write_input_file("runs.csv", table)).findings
    assert finding.message.startswith("wide net (5e5e5e5e) reports")


def test_metric_columns_are_inferred_in_mlflow_web_download():
    write_input_file(
        "runs.csv",
        "Start Time,Duration,Run ID,Name,Status,learning_rate,acc,gain\nx,2s,a,n,FINISHED,0.1,0.9,3\n",
    )

    def get_metric_names(**columns):
        [run] = read_payload("algo-model", "runs.csv", columns=columns)["experiments"]
        return [metric["name"] for metric in run["metrics"]]

    assert get_metric_names() == ["acc"]
    assert get_metric_names(metrics="acc, gain") == ["acc", "gain"]


def test_long_format_metric_table_is_read():
    table = "experiment;metric;value;baseline\ne1;auc;0,812;0,79\ne1;loss;1,234;\n"
    [run] = read_payload("algo-model", write_input_file("t.csv", table))["experiments"]
    assert [metric["value"] for metric in run["metrics"]] == [0.812, 1.234]
    assert run["baseline"] == {"metrics": [{"name": "auc", "value": 0.79}]}


def test_json_with_any_suffix_is_merged_with_a_table():
    json_file = write_input_file("old.txt", json.dumps({"feedback": [{"id": "a", "verbatim": "Slow"}]}))
    items = read_payload(
        "user-feedback", [json_file, write_input_file("new.csv", "id,feedback\nb,Broken\n")]
    )["feedback"]
    assert [item["id"] for item in items] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", "id,title\na,x\na,y\n", "line 3: id: 'a' is also at t.csv: line 2"),
        ("t.csv", "id,title\n,x\n", "line 2: id: the cell is empty"),
        ("t.csv", "a,b\n1,2\n", "or name it with --column id=HEADER"),
        ("t.pdf", "%PDF", "takes a JSON object in the format task-graph, or a table"),
        ("t.json", '{"task": []}', "Did you mean 'tasks'"),
        ("t.json", '{"tasks": ' + "[" * 150 + "]" * 150 + "}", "more than 100 levels"),
        ("t.json", "[" * 1_000_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_invalid_input_error_names_the_cause(cli, name, text, cause):
    result = cli("review", "--domain", "project-management", "--input", write_input_file(name, text))
    assert result.status == 2 and cause in result.err


def test_file_over_size_limit_is_rejected():
    with open("huge.csv", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(anvil.InputError, match="512 MiB"):
        build_plan("user-feedback", "huge.csv")


def test_conflicting_inputs_are_rejected():
    with pytest.raises(anvil.InputError, match="question: the inputs give different values"):
        build_plan("market-research", [{"question": "How large?"}, {"question": "How fast?"}])


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
@pytest.mark.parametrize("domain", ["project-management", "requirement-alignment"])
def test_a_frame_keeps_the_links_in_jiras_repeated_columns(library, domain):
    link = "Inward issue link (Blocks)" if domain == "project-management" else "Inward issue link (Test)"
    file = write_input_file("a.csv", f"Issue key,Summary,{link},{link}\nA-1,a,A-2,A-3\nA-2,b,,\nA-3,c,,\n")
    assert read_payload(domain, library.read_csv(file)) == read_payload(domain, file)


@pytest.mark.parametrize("status_cells", ["Won't Fix,", "Won’t Do,", "Fixed,", "已完成,", "Live,Done"])
def test_closed_task_is_not_reported_as_orphan(status_cells):
    text = (
        f"Key,Blocked by,Status,Status Category\nA-1,A-2,Open,\nA-2,,Open,\nA-3,,{status_cells}\n"
        "A-4,,Live,To Do\n"
    )
    assert get_rules_and_paths("project-management", write_input_file("a.csv", text)) == [
        ("orphan-task", "task/A-4")
    ]


@pytest.mark.parametrize("status_cells", ["Won't Fix,", "CLOSED,NOT_PLANNED"])
def test_dropped_plan_is_ignored_and_completed_requirement_needs_no_plan(status_cells):
    text = "id,type,serves,status,State reason\nR1,Requirement,,Completed,\nR2,Requirement,,Open,\n"
    findings = get_rules_and_paths(
        "product-planning", write_input_file("a.csv", f"{text}P1,Plan,R2,{status_cells}\n")
    )
    assert findings == [("orphan-requirement", "requirement/R2")]


@pytest.mark.parametrize(
    "status_cells", ["Reopened,Fixed", "Open,Next sprint", "Escalated,None", "Escalated,-"]
)
def test_a_resolution_does_not_hide_open_feedback(status_cells):
    text = f"Id,Description,Status,Resolution\n1,Slow,{status_cells}\n2,Crash,Live,Fixed\n"
    assert get_rules_and_paths("user-feedback", write_input_file("a.csv", text)) == [
        ("unclosed", "feedback/1")
    ]


def test_matrix_placeholders_are_ignored_and_free_text_is_not_split():
    text = 'Requirement,Test case\n"Export to CSV, TSV and xlsx","TC 1, TC 2"\nR2,TBD\nR3,Not covered\nR4,?\n'
    file = write_input_file("a.csv", text)
    assert get_rules_and_paths("requirement-alignment", file) == [
        ("trace-gap", f"requirement/R{n}") for n in (2, 3, 4)
    ]
    links = [(link["from"], link["to"]) for link in read_payload("requirement-alignment", file)["edges"]]
    assert links == [("Export to CSV, TSV and xlsx", case) for case in ("TC 1", "TC 2")]


@pytest.mark.parametrize(
    ("domain", "text", "note"),
    [
        ("algo-model", "name,accuracy\nforest,0.9\nmean,0.5\n", "line 3 was taken for a footer"),
        ("user-feedback", "Key,Body\n1,Slow\nGenerated at noon by p1 using Jira 9.4,\n", "line 3 was taken"),
        ("project-management", "Key,Blocks\nA-1,A-9\n", "A-1 blocks A-9"),
        ("project-management", "Key,Original Estimate\nA-1,8\n", "'8' is not Jira's count of seconds"),
        ("project-management", "Key,Original Estimate\nA-1,2d 4h\n", "'2d 4h' is not Jira's count"),
    ],
    ids=range(5),
)
def test_skipped_data_adds_a_note(domain, text, note):
    assert note in " ".join(anvil.review(domain=domain, input=write_input_file("a.csv", text)).notes)


def test_header_row_with_pandas_index_column_is_detected():
    file = write_input_file("a.csv", ",Key,Art,Wer\n0,A-1,Task,p1\n1,A-2,Bug,p2\n")
    assert [task["id"] for task in read_payload("project-management", file)["tasks"]] == ["A-1", "A-2"]


def test_githubs_milestone_keeps_its_date():
    issues = [{"number": 1, "title": "a", "milestone": {"title": "v1", "dueOn": "2026-03-01T00:00:00Z"}}]
    data = read_payload("project-management", write_input_file("a.json", json.dumps(issues)))
    assert data["milestones"] == [{"id": "v1", "due": "2026-03-01", "tasks": ["1"]}]


def test_hyperparameter_uses_the_tables_thousands_separator():
    data = read_payload(
        "algo-model", write_input_file("a.csv", "run_id;metrics.auc;params.steps\na;0,81;20.000\n")
    )
    assert data["experiments"][0]["hyperparams"] == {"steps": "20000"}
