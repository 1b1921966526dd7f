"""A user's script that calls every public function. It is type-checked, not executed."""

import asyncio
from pathlib import Path

import polars as pl
from pydantic_ai.models.openai import OpenAIChatModel

import anvil

model = "openai-chat:local"
finding = {"path": "a.py", "quote": "total / n", "severity": "high", "message": "n can be 0."}

run = anvil.review("main...HEAD", repo=Path("."), model=[model, "checks"], budget={"usd": 2}, exclude="*.md")
messages = [kept.message for kept in run.kept]
findings_frame = run.frame("findings")
strict_run = run.decide(min_severity="high")
async_run = asyncio.run(anvil.areview(input=Path("a.diff"), prices={model: {"input": 1, "output": 4}}))
plan = anvil.plan(input=pl.read_csv("tasks.csv"), domain="project-management", columns={"id": "Key"})
estimated_usd = plan.estimate.usd
anchors = anvil.anchor("HEAD", findings=[finding], include=["vendor/**"])
first_line = anchors[0].start
prompt = anvil.verifier_prompt("HEAD", findings=pl.DataFrame([finding]), max_bytes=100_000)
prompt_text = prompt.text if prompt else ""
submitted_run = anvil.submit("HEAD", findings="findings.json", verdicts=Path("verdicts.json"), reviewer="a")
async_submitted_run = asyncio.run(anvil.asubmit(findings={"findings": [finding]}, verifier=model))
run_id = anvil.runs(store=".anvil")[0]["id"]
stored_run = anvil.load_run(run_id, repo=".")
reanchored_run = anvil.reanchor(stored_run, packs=["packs"], orientation="recall-first")
rule_counts = {row["id"]: row["rules"] for row in anvil.domains(packs="packs")}

loop_run = anvil.loop("2 rounds", preset="pr", model=model, max_tool_calls=4)
loop_status = loop_run.status
async_loop_run = asyncio.run(anvil.aloop("review only", repo=".", history=False, timeout=60))
stored_loop = anvil.load_loop("latest", store=".anvil")
markdown = anvil.to_markdown(loop_run)
sarif_log = anvil.to_sarif(run)
github_payload = anvil.to_github(run)
posted_url = anvil.post(run, "acme/shop#7", repo=".").url

dataset = anvil.load_dataset("bundled", data_dir=Path("data"))
cost = anvil.preview(dataset, {"local": model}, repeats=2, concurrency=4)
results = anvil.experiment(dataset, [anvil.Variant("cold", model=model, temperature=0), "checks"], budget=5)
reviewer_names = results.reviewers
async_results = asyncio.run(anvil.aexperiment(variants={"local": {"model": model}}, budget={"requests": 9}))
differences = anvil.compare(results, ["cold", "checks"], metric="recall").differences
calibration = anvil.calibrate(results, "cold", target_precision=0.9)
precision_bound = calibration.bound["precision"]
first_reply = anvil.transcript(run, finding=run.findings[0], store=".anvil").calls[0].reply
widget = anvil.label(run, store=".anvil")

low_effort = anvil.ModelConfig("openai:gpt-6.1-sol", reasoning_effort="low")
local = anvil.ModelConfig(
    model=model, name="local", base_url="http://localhost:8080/v1", price={"input": 0, "output": 0}
)
mixed_run = anvil.review(
    model=[low_effort, OpenAIChatModel("own"), "fast"], verifier=local, model_configs={"fast": local}
)
configured_loop = anvil.loop(
    model=local, fixer=low_effort, advisor=anvil.ModelConfig(OpenAIChatModel("own"), name="own")
)
listed_results = anvil.experiment(dataset, [low_effort, local], judge=OpenAIChatModel("own"))
named_results = anvil.experiment(dataset, {"low": low_effort, "local": local})
config_comparison = anvil.compare(dataset, model=[low_effort, local], judge=local)

pack_directory = anvil.new_pack("release-notes", Path("packs"))
has_passed = anvil.check_pack(pack_directory).passed
diagnoses = anvil.probe(domain=["release-notes"], packs=pack_directory, derive=True, seed=1).diagnoses
report_page = anvil.report("review", out="reports", domain="architecture")[0].page
