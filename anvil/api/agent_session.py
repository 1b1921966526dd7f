"""Reviews that an external agent performs step by step, while anvil anchors, decides and tracks coverage.

The `Field` descriptions, the results and the error messages in this module are sent to the agent's model.
"""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, WithJsonSchema

from anvil.api import listings
from anvil.engine.errors import InputError, suggest_name
from anvil.engine.masking import mask_secrets
from anvil.engine.records import Claim, Remark, VerifierVerdict
from anvil.engine.schema import build_compact_schema
from anvil.packs.evidence import EvidenceError, EvidenceTool, Toolbox
from anvil.packs.loader import load_pack
from anvil.pipeline.executor import predict_unread_files
from anvil.pipeline.external_findings import (
    anchor_findings,
    build_external_verifier_prompt,
    build_submitted_pass,
    get_explicit_verifier,
    submit_findings,
)
from anvil.pipeline.planning import Plan
from anvil.pipeline.setup import open_plan, open_session, open_user_settings
from anvil.pipeline.sync import run_blocking
from anvil.sources.git import Repository

JsonObject = dict[str, Any]
Domain = Annotated[str, Field(description="A pack's id, as `domains` lists it")]
# Each entry's schema is published but not enforced here, so one malformed entry does not reject the rest.
Claims = list[Annotated[Any, WithJsonSchema(build_compact_schema(Claim))]]
Findings = list[Annotated[Any, WithJsonSchema(build_compact_schema(Remark))]]
Verdicts = list[Annotated[Any, WithJsonSchema(build_compact_schema(VerifierVerdict))]]

_MAX_PATH_LIST_CHARS = 20_000


def _summarize_bundles(plan: Plan) -> list[JsonObject]:
    """List each bundle's paths, or only their count if the paths would fill the agent's context."""
    if sum(len(path) for bundle in plan.bundles for path in bundle.paths) > _MAX_PATH_LIST_CHARS:
        return [{"id": bundle.id, "path_count": len(bundle.paths)} for bundle in plan.bundles]
    return [{"id": bundle.id, "paths": bundle.paths} for bundle in plan.bundles]


@dataclass
class _OpenReview:
    plan: Plan
    toolbox: Toolbox
    requested_bundles: list[str] = field(default_factory=list)
    """The bundles whose prompts the agent has received. Only these count as reviewed."""
    pending_submission: tuple[JsonObject, str] | None = None
    """The reviewer's reply and name, until the verdicts arrive."""


class AgentSession:
    """The state of one agent in one repository: its active packs and its open review."""

    def __init__(self, repo: Path, options: dict[str, Any]) -> None:
        self._settings = open_user_settings(repo, **options)
        repository = Repository.find_containing(repo)
        self._repo, self._options = repository.root if repository else repo.resolve(), options
        self._tools_by_domain: dict[str, dict[str, EvidenceTool]] = {}
        self._review: _OpenReview | None = None

    def list_domains(self) -> JsonObject:
        """Return a row for each pack, with whether it is active."""
        packs = listings.domains(repo=self._repo, **self._options)
        return {"domains": [{**pack, "active": pack["id"] in self._tools_by_domain} for pack in packs]}

    def activate_pack(self, domain: Domain) -> JsonObject:
        """Enable the evidence tools of `domain`, and return their names and the pack's input schema."""
        pack = load_pack(domain, self._settings.packs)
        self._tools_by_domain[domain] = {
            f"{domain.replace('-', '_')}_{tool.name}": tool for tool in pack.tools
        }
        return {"tools": list(self._tools_by_domain[domain]), "input_schema": pack.input.model_json_schema()}

    def deactivate_pack(self, domain: Domain) -> JsonObject:
        """Disable the evidence tools of `domain`, and return their names."""
        if domain not in self._tools_by_domain:
            raise InputError(f"{domain!r} is not active. {suggest_name(domain, self._tools_by_domain)}")
        return {"removed": list(self._tools_by_domain.pop(domain))}

    def plan_review(
        self,
        domain: Domain | None = None,
        target: Annotated[str | None, Field(description="A commit, range, path or pull request")] = None,
        input: Annotated[
            JsonObject | str | None,
            Field(description="A payload, a diff's text, or a file in the repository"),
        ] = None,
        bundle: Annotated[
            str | None, Field(description="Alone: take up this bundle of the open plan")
        ] = None,
    ) -> JsonObject:
        """Start a review and return its first prompt, or return the prompt of `bundle` in the open review."""
        if bundle is not None:
            if (domain, target, input) != (None, None, None):
                raise InputError("bundle: give it alone. It names a part of the plan that is open.")
            return self._request_bundle(bundle)
        options = self._options | ({"domain": domain} if domain else {})
        plan = open_plan(target, self._repo, self._resolve_input_path(input), **options)
        self._review = _OpenReview(plan, Toolbox(plan.subject, 0))
        return {
            "domain": plan.pack.id,
            "target": plan.review_input.name,
            "bundles": _summarize_bundles(plan),
            "excluded": dict(Counter(plan.excluded.values())),
            "skipped": len(plan.skipped),
            "unread": [file.model_dump() for file in predict_unread_files(plan)],
            "bounded": plan.pack.bounded,
            "notes": list(plan.notes),
            **(self._request_bundle(plan.bundles[0].id) if plan.bundles else {"remaining": []}),
        }

    def compute_anchors(self, findings: Claims) -> JsonObject:
        """Return the anchor of each finding in the open review, without storing anything."""
        anchors = anchor_findings(self._open_review.plan, findings)
        return {"anchors": [anchor.model_dump(mode="json", exclude_none=True) for anchor in anchors]}

    def submit_review(
        self,
        findings: Findings | None = None,
        bundles: Annotated[
            list[str] | None, Field(description="Those that you finished (default: all that you took up)")
        ] = None,
        reviewer: Annotated[str, Field(description="Your model's name, for the record")] = "agent",
        verify: Annotated[
            bool, Field(description="False records the findings at once, with no verdicts of yours")
        ] = True,
        verdicts: Annotated[Verdicts | None, Field(description="Second call: the verifier's")] = None,
        ticket: Annotated[str | None, Field(description="Second call: from the verifier's reply")] = None,
    ) -> JsonObject:
        """Store the open review, or return the verifier's prompt if the findings still need verdicts."""
        review = self._open_review
        if (findings is None) == (verdicts is None):
            raise InputError("Give `findings` in one call, and `verdicts` for them in the next.")
        if findings is None:
            if review.pending_submission is None:
                raise InputError("No findings await verdicts. Submit `findings` first.")
            return self._store_run(*review.pending_submission, {"verdicts": verdicts, "ticket": ticket})
        for id in set(bundles or ()) - set(review.requested_bundles):
            raise InputError(f"bundles: {id!r} was not taken up. Get its prompt from `plan`, and review it.")
        reply = {
            "findings": findings,
            "bundles": list(review.requested_bundles) if bundles is None else bundles,
        }
        if verify and not get_explicit_verifier(review.plan):
            review_pass = build_submitted_pass(review.plan, reply, reviewer)
            if prompt := build_external_verifier_prompt(review.plan, review_pass):
                review.pending_submission = reply, reviewer
                return {"status": "awaiting-verdicts", "verifier_prompt": prompt.text}
        return self._store_run(reply, reviewer, None)

    @property
    def evidence_tools(self) -> dict[str, EvidenceTool]:
        """The evidence tools of the active packs, by MCP tool name."""
        return {name: tool for tools in self._tools_by_domain.values() for name, tool in tools.items()}

    def call_evidence_tool(self, name: str, arguments: JsonObject) -> JsonObject:
        review = self._open_review
        tool = self._tools_by_domain.get(review.plan.pack.id, {}).get(name)
        if tool is None:
            raise EvidenceError(f"{name} is of another pack than the open plan, {review.plan.pack.id}.")
        result = review.toolbox.call_tool(tool.name, arguments).model_dump(mode="json")
        masked: JsonObject = mask_secrets(result, set(review.plan.secrets))
        return masked

    @property
    def _open_review(self) -> _OpenReview:
        if self._review is None:
            raise InputError("No review is open. Call `plan` first.")
        return self._review

    def _request_bundle(self, id: str) -> JsonObject:
        review, bundles = self._open_review, {bundle.id: bundle for bundle in self._open_review.plan.bundles}
        if id not in bundles:
            raise InputError(f"bundle: the plan has none called {id!r}. {suggest_name(id, bundles)}")
        if id not in review.requested_bundles:  # Each new bundle resets the tool call limit.
            review.requested_bundles.append(id)
            review.toolbox = Toolbox(review.plan.subject, review.plan.settings.max_tool_calls)
        prompt, requested = review.plan.build_review_prompt(bundles[id]), set(review.requested_bundles)
        remaining = [other for other in bundles if other not in requested]
        next_step = (
            "call `plan` with the next `bundle`" if remaining else "pass all your findings to `submit`"
        )
        return {
            "bundle": id,
            "prompt": prompt.text,
            "remaining": remaining,
            "next": f"Work out the findings that the prompt asks for. In place of a reply, {next_step}.",
        }

    def _resolve_input_path(self, input: JsonObject | str | None) -> Any:
        """Resolve a path inside the repository, so that `-` cannot read the protocol's stream either."""
        if not isinstance(input, str) or not input or "\n" in input:
            return input
        if "\0" in input or not (path := (self._repo / input).resolve()).is_relative_to(self._repo):
            raise InputError(f"input: {input} is outside {self._repo}. Pass its content, or move it inside.")
        return path

    def _store_run(self, reply: JsonObject, reviewer: str, verdicts: JsonObject | None) -> JsonObject:
        plan = self._open_review.plan

        async def submit_and_summarize() -> JsonObject:
            async with open_session(self._repo, plan.settings) as session:
                run = await submit_findings(plan, session, reply, reviewer, verdicts)
            finding_fields = {"id", "message", "severity", "verdict", "disposition", "reason", "anchor"}
            return {
                **run.model_dump(mode="json", include={"id", "status", "notes"}),
                "findings": [
                    f.model_dump(mode="json", include=finding_fields, exclude_none=True) for f in run.findings
                ],
                "coverage": dict(Counter(candidate.outcome for candidate in run.candidates)),
                "unread": [file.model_dump() for file in run.unread],
                "problems": [problem.reason for problem in run.problems],
            }

        summary = run_blocking(submit_and_summarize())
        self._review = None
        return summary
