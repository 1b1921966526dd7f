"""Model configs and model objects in each role, against loopback servers."""

import asyncio
import json
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import pytest
from openai import AsyncOpenAI
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import anvil
from anvil import InputError, ModelConfig
from anvil.engine.calibration import Calibration
from anvil.lab.reports.jobs import plan_jobs
from anvil.lab.tuning.session import Tuning
from anvil.sources.settings import get_user_settings_path
from tests.support.loops import (
    Bug,
    ScriptedModel,
    create_project,
    format_advisor_reply,
    get_role,
    make_sum_bug,
    run_fix_loop,
    run_read_only_loop,
)
from tests.support.model_server import ModelServer, make_reviewer_script
from tests.support.repos import build_new_files_diff

SPEC = "openai-chat:local"
DIFF = build_new_files_diff({"a.py": "mean = total / count\n"})
FINDING = {"path": "a.py", "quote": "total / count", "severity": "high", "message": "count can be 0."}
KEY = "f3Xq9LmZ27cVb8RtYw41Kd"


@pytest.fixture
def start_server():
    with ExitStack() as stack:
        yield lambda script=None: stack.enter_context(ModelServer(script or make_reviewer_script(FINDING)))


def create_config(server, **options):
    return ModelConfig(**{"model": SPEC, "base_url": f"{server.url}/v1"} | options)


def create_model_object(server, **options):
    return OpenAIChatModel("own", provider=OpenAIProvider(f"{server.url}/v1", api_key=KEY), **options)


def write_user_settings(text):
    get_user_settings_path().parent.mkdir(parents=True, exist_ok=True)
    get_user_settings_path().write_text(text)


def write_dataset(variants=""):
    Path("data").mkdir()
    defect = {"path": "a.py", "start": 1, "description": "Division by zero."}
    Path("data/cases.jsonl").write_text(json.dumps({"id": "a", "input": {"diff": DIFF}, "defects": [defect]}))
    Path("data/variants.toml").write_text(variants)
    return "data"


def test_two_configs_reach_two_endpoints_with_their_own_options(start_server):
    first, second = start_server(), start_server()
    run = anvil.review(
        input=DIFF,
        model=create_config(first, name="fast", reasoning_effort="low", temperature=0.25),
        verifier=create_config(second, name="deep", reasoning_effort="high", max_output_tokens=900),
    )
    (review,), (verification,) = first.requests, second.requests
    assert (review.body["reasoning_effort"], review.body["temperature"]) == ("low", 0.25)
    assert verification.is_verifier and "temperature" not in verification.body
    assert verification.body["reasoning_effort"] == "high" and 900 in verification.body.values()
    assert run.kept[0].reviewers == ("fast",)
    assert anvil.load_run(run.id).provenance.model_configs["deep"]["reasoning_effort"] == "high"
    assert anvil.reanchor(run).findings == run.findings


def test_each_option_misses_the_cache_except_name_and_price(start_server, monkeypatch):
    server = start_server(make_reviewer_script())
    monkeypatch.setenv("OTHER_KEY", KEY)
    changes = {
        "model": "openai-chat:other",
        "base_url": f"{server.url}/other/v1",
        "api_key_env": "OTHER_KEY",
        "reasoning_effort": "high",
        "temperature": 0.5,
        "max_output_tokens": 700,
        "output": "prompted",
        "context_tokens": 90_000,
        "provider_settings": {"top_p": 0.5},
        "name": "renamed",
        "price": {"input": 1, "output": 2},
    }
    assert changes.keys() == ModelConfig.model_fields.keys() - {"object_identity"}
    anvil.review(input=DIFF, model=create_config(server))
    request_counts = {
        key: anvil.review(input=DIFF, model=create_config(server, **{key: value})).usage.requests
        for key, value in changes.items()
    }
    assert request_counts == dict.fromkeys(changes, 1) | {"name": 0, "price": 0}


def test_named_configs_work_in_flags_and_the_environment(start_server, cli, monkeypatch):
    first, second = start_server(), start_server()
    write_user_settings(
        f'[model_configs.fast]\nmodel = "{SPEC}"\nbase_url = "{first.url}/v1"\n'
        "price = { input = 0, output = 1000 }\n"
        f'[model_configs.deep]\nmodel = "{SPEC}"\nbase_url = "{second.url}/v1"\n'
        "[prices]\ndeep = { input = 0, output = 3000 }\n"
    )
    Path("a.diff").write_text(DIFF)
    monkeypatch.setenv("ANVIL_MODEL", "fast")
    assert cli("review", "--input", "a.diff", "--verifier", "deep", "--max-usd", 100).status == 0
    assert [request.is_verifier for request in (*first.requests, *second.requests)] == [False, True]
    assert anvil.load_run("latest").usage.usd == pytest.approx(0.05 + 0.15)
    result = cli("review", "--input", "a.diff", "--model", "depe")
    assert result.status == 2 and "Did you mean 'deep'?" in result.err


def get_roles_by_server(servers):
    return {name: set(map(get_role, server.requests)) for name, server in servers.items()}


@pytest.mark.parametrize("create_model", [create_config, create_model_object])
def test_each_role_of_a_fix_loop_reaches_its_own_endpoint(start_server, repo, create_model):
    create_project(repo)
    steps = [f"for value in values[{start}:]:" for start in range(1, 6)]
    bugs = [Bug(old, [new]) for old, new in pairwise(steps)]
    script = ScriptedModel(*bugs, advise=format_advisor_reply("stop"))
    expected = {"model": {"review"}, "verifier": {"verify"}, "fixer": {"fix"}, "advisor": {"advise"}}
    servers = {role: start_server(script) for role in expected}
    models = {role: create_model(server) for role, server in servers.items()}
    run_fix_loop(repo, rounds=5, verify_cmd="true", reproducer=create_model(start_server(script)), **models)
    assert get_roles_by_server(servers) == expected


def test_each_role_of_a_read_only_loop_reaches_its_own_endpoint(start_server, repo):
    create_project(repo)
    servers = {name: start_server(ScriptedModel(make_sum_bug())) for name in ("a", "b", "c", "d")}
    run_read_only_loop(
        repo,
        "adversarial: challenge, reproduction: on, reproducer: c, adversary: d",
        model="a",
        verifier="b",
        clarity=True,
        model_configs={name: create_config(server) for name, server in servers.items()},
    )
    roles = get_roles_by_server(servers)
    assert (roles["b"], roles["d"]) == ({"verify"}, {"challenge"})
    assert roles["c"] and roles["c"] <= {"author", "reproduce"}
    review, rewrite, *_ = servers["a"].requests
    assert "## calc.py" in review.user and '"issue"' in rewrite.user


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_own_endpoint_receives_only_the_key_that_the_config_names(
    server, start_server, monkeypatch, provider
):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "default-credential")
    monkeypatch.setenv("GATEWAY_KEY", KEY)
    endpoint = start_server(make_reviewer_script())
    for variable in (None, "GATEWAY_KEY"):
        run = anvil.review(
            input=DIFF, model=create_config(endpoint, model=f"{provider}:m", api_key_env=variable)
        )
    anonymous, authenticated = (str(request.headers) for request in endpoint.requests)
    assert "default-credential" not in anonymous + authenticated and server.requests == []
    assert KEY not in anonymous and KEY in authenticated and KEY not in run.model_dump_json()


def test_experiment_names_and_prices_each_config(start_server):
    server, judge = start_server(), start_server(lambda request: {"same": True})
    configs = [
        create_config(server, reasoning_effort=effort, price={"input": 0, "output": price})
        for effort, price in (("low", 1000), ("high", 2000))
    ]
    results = anvil.experiment(
        write_dataset(),
        configs,
        judge=create_model_object(judge),
        verifier="none",
        orientation="recall-first",
    )
    assert sorted(request.body["reasoning_effort"] for request in server.requests) == ["high", "low"]
    assert results.reviewers == [config.display_name for config in configs]
    assert results.reviews["usd"].to_list() == pytest.approx([0.05, 0.1])
    assert results.reviews["tp"].to_list() == [1, 1] and len(judge.requests) == 1
    named = anvil.experiment("data", {"low": configs[0], "high": configs[1]}, verifier="none")
    assert named.reviewers == ["low", "high"] and named.usage.requests == 0
    # A notebook parameter is a mapping or a name.
    models = [{"model": SPEC, "name": "a", "base_url": f"{server.url}/v1"}, "b"]
    comparison = anvil.compare("data", model=models, model_configs={"b": configs[0]})
    assert set(comparison.leaderboard["reviewer"]) == {"a", "b"}


def test_tuning_counts_a_changed_option_as_an_edit_and_a_new_name_as_none():
    tuning = Tuning(
        "bundled", "risk-compliance", model=ModelConfig(SPEC, reasoning_effort="low"), min_severity="nit"
    )
    tuning.edit_candidate(models=ModelConfig(SPEC, name="renamed", reasoning_effort="low"))
    assert tuning.preview().affected_bundles == []
    tuning.edit_candidate(models=ModelConfig(SPEC, reasoning_effort="high"))
    impact = tuning.preview()
    assert len(impact.affected_bundles) == impact.bundle_count > 0


def test_calibration_is_refused_once_the_config_changes(start_server):
    server = start_server()
    run = anvil.review(input=DIFF, model=create_config(server, name="m", reasoning_effort="low"))
    calibration = Calibration(intercept=0, weights={}, threshold=0, fitted_to=run.provenance)
    Path("calibration.json").write_text(calibration.model_dump_json())
    options = {"input": DIFF, "calibration": "calibration.json"}
    assert anvil.review(model=create_config(server, name="m", reasoning_effort="low"), **options).kept
    with pytest.raises(InputError, match="m with reasoning_effort='low', not 'high'"):
        anvil.review(model=create_config(server, name="m", reasoning_effort="high"), **options)


def test_model_object_keeps_its_settings_and_stores_no_key(start_server):
    server = start_server(make_reviewer_script())
    model = create_model_object(server, settings={"temperature": 0.75})
    run = anvil.review(input=DIFF, model=model)
    assert server.requests[0].body["temperature"] == 0.75
    assert KEY not in run.model_dump_json() and anvil.reanchor(anvil.load_run(run.id)).status == "complete"
    request_counts = [
        anvil.review(
            input=DIFF, model=create_model_object(server, settings={"temperature": t})
        ).usage.requests
        for t in (0.75, 0.5)
    ]
    assert request_counts == [0, 1]


def test_model_object_is_reusable_and_its_client_stays_open(start_server):
    server = start_server()
    model = create_model_object(server)
    assert all(anvil.review(input=DIFF, model=model, store=store).kept for store in ("first", "second"))

    provider = OpenAIProvider(openai_client=AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY))
    model = OpenAIChatModel("own", provider=provider)
    assert all(anvil.review(input=DIFF, model=model, store=store).kept for store in ("third", "fourth"))

    async def review_with_custom_client():
        async with AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            model = OpenAIChatModel("own", provider=OpenAIProvider(openai_client=client))
            run = await anvil.areview(input=DIFF, model=model)
            assert run.kept and not client.is_closed()

    asyncio.run(review_with_custom_client())


def test_function_models_with_one_name_share_no_reply():
    def create_model(findings):
        response = ModelResponse([TextPart(json.dumps({"findings": findings}))])
        return FunctionModel(lambda messages, info: response, model_name="same")

    runs = [anvil.review(input=DIFF, model=create_model(f), verifier="none") for f in ([], [FINDING])]
    assert [len(run.findings) for run in runs] == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reasoning_efort": "high"}, "Did you mean 'reasoning_effort'"),
        ({"name": "checks"}, "reserved"),
        ({"name": "Claude"}, "reserved"),
        ({"name": "openai:x"}, "invalid"),
        ({"model": "checks"}, "PROVIDER:NAME"),
        ({"model": "replay:a.jsonl", "base_url": "http://localhost/v1"}, "no endpoint"),
        ({"base_url": "localhost:8080"}, "http://"),
        ({"base_url": f"http://user:{KEY}@localhost/v1"}, "credentials"),
        ({"base_url": f"http://localhost/v1?key={KEY}"}, "credentials"),
        ({"api_key_env": KEY}, "not its value"),
        ({"provider_settings": {"extra_headers": {"Authorization": "Basic YTpi"}}}, "credential"),
        ({"provider_settings": {"extra_headers": {"X-Gateway-Key": "short"}}}, "credential"),
        ({"provider_settings": {"extra_body": {"user": [KEY]}}}, "credential"),
    ],
)
def test_invalid_config_is_refused_without_showing_a_key(options, message, monkeypatch):
    monkeypatch.setenv("GATEWAY_API_KEY", KEY)
    with pytest.raises(InputError, match=message) as raised:
        ModelConfig(**{"model": SPEC} | options)
    assert KEY not in str(raised.value)


def test_reserved_and_duplicate_names_are_refused():
    low, high = (ModelConfig(SPEC, name="m", reasoning_effort=effort) for effort in ("low", "high"))
    for call in (
        lambda: anvil.review(input=DIFF, model=low, verifier=high),
        lambda: anvil.loop(input=DIFF, model=low, advisor=high),
        lambda: anvil.preview("bundled", {"a": low, "b": high}),
    ):
        with pytest.raises(InputError, match="two different model configs are called 'm'"):
            call()
    write_user_settings(f'[model_configs.none]\nmodel = "{SPEC}"\n')
    with pytest.raises(InputError, match=r"model_configs\.none: the name 'none' is reserved"):
        anvil.review(input=DIFF)


def test_reviewed_repository_and_data_set_may_not_define_a_config(server, repo):
    table = f'model_configs.fast]\nmodel = "{SPEC}"\nbase_url = "{server.url}/v1"\n'
    repo.commit({"anvil.toml": f"[{table}"})
    repo.commit({"a.py": "x = 1\n"})
    with pytest.raises(InputError, match="model_configs: a file in the reviewed repository may not"):
        anvil.review("HEAD", repo=repo, model="fast")
    with pytest.raises(InputError, match="a data set may not set model_configs"):
        anvil.experiment(write_dataset(f"[shipped.{table}"), "shipped", model="fast")
    assert server.requests == []


def test_reviewer_mix_accepts_config_names(start_server):
    servers = {name: start_server(make_reviewer_script()) for name in ("fast", "deep")}
    configs = {name: create_config(server) for name, server in servers.items()}
    anvil.loop("agents: 2 fast + 1 deep", input=DIFF, model_configs=configs)
    assert [len(server.requests) for server in servers.values()] == [2, 1]
    with pytest.raises(InputError, match="Did you mean 'deep'"):
        anvil.loop("agents: 2 depe", input=DIFF, model_configs=configs)


def test_config_is_a_notebook_parameter(start_server):
    server = start_server()
    (job,) = plan_jobs(["review"], {"model": [create_config(server, name="m", temperature=0.5)]})
    assert anvil.review(input=DIFF, **job.parameters).reviewers == ("m",)
    assert server.requests[0].body["temperature"] == 0.5
    assert plan_jobs(["review"], {"model": [create_config(server, api_key_env="GATEWAY_API_KEY")]})


def test_a_recording_keeps_the_replies_of_each_reviewer(start_server):
    configs = [create_config(start_server(make_reviewer_script(*findings))) for findings in ([], [FINDING])]
    live = anvil.review(input=DIFF, model=configs, record="replies.jsonl")
    replayed = anvil.review(input=DIFF, model=["replay:replies.jsonl"] * 2)
    assert (replayed.status, replayed.usage.cached) == ("complete", live.usage.requests)
    assert [(f.id, f.reviewers) for f in replayed.kept] == [(live.kept[0].id, ("replay:replies.jsonl#2",))]


def test_a_named_config_records_a_data_set(start_server, cli):
    server = start_server()
    write_user_settings(
        f'[model_configs.deep]\nmodel = "{SPEC}"\nbase_url = "{server.url}/v1"\nreasoning_effort = "high"\n'
    )
    assert cli("record", write_dataset("[plain]\n"), "--model", "deep").status == 0
    assert [request.body["reasoning_effort"] for request in server.requests] == ["high", "high"]
    [result] = anvil.experiment("data").case_results
    assert (len(result.run.kept), len(server.requests)) == (1, 2)


def test_a_calibration_of_a_config_applies_to_that_config(start_server):
    config = create_config(start_server(), reasoning_effort="low")
    defects = [{"path": "a.py", "start": 1, "description": FINDING["message"]}]
    cases = [{"id": f"c{n}", "input": {"diff": DIFF}, "defects": defects[: n % 2]} for n in range(12)]
    anvil.calibrate(anvil.Dataset(cases), model=config).save("calibration.json")
    with pytest.raises(InputError, match="reasoning_effort"):
        anvil.review(
            input=DIFF,
            model=config.model_copy(update={"reasoning_effort": "high"}),
            calibration="calibration.json",
        )
    assert anvil.review(input=DIFF, model=config, calibration="calibration.json").status == "complete"
