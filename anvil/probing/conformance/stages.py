"""Running one fixture through each pipeline stage."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from anvil.api import reviews as api
from anvil.engine.errors import InputError
from anvil.engine.masking import contains_mask
from anvil.engine.run import Run
from anvil.engine.specs import REPLAY
from anvil.models.messages import Prompt, Reply, Request
from anvil.models.replay import Recording, write_recordings
from anvil.packs.evidence import EvidenceError, EvidenceTool
from anvil.pipeline.anchoring import anchor_claim
from anvil.pipeline.planning import Plan
from anvil.pipeline.verifier import VERIFIER_BATCH_SIZE, build_verifier_prompt
from anvil.probing.claim_generation import derive_claims
from anvil.probing.claims import LabelledClaim
from anvil.probing.fixtures import Fixture
from anvil.probing.trials import REQUIRED_MODES, build_mode_contexts

_MIN_LEAK_LENGTH = 24
"""The minimum length of a line that counts as a leak. Two candidates may share a shorter line by chance."""


@dataclass
class FixtureRunner:
    """Runs one fixture. Each `check_` method yields a message for each violation that it finds."""

    pack_directory: Path
    fixture: Fixture
    temp_directory: Path
    """An empty directory, so that no project settings apply and no run stays in the user's store."""

    @property
    def stages(self) -> dict[str, Callable[[], Iterable[str]]]:
        return {
            "P0-P1 candidates and gate": self.check_candidates,
            "P2-P3 bundles and rules": self.check_bundles,
            "P4 checks": self.check_deterministic_findings,
            "P4 evidence tools": self.check_evidence_tools,
            "P5 anchors": self.check_anchors,
            "P5 feeding modes": self.check_probe_modes,
            "P4-P7 review": self.check_scripted_review,
        }

    @cached_property
    def options(self) -> dict[str, Any]:
        return {
            "input": self.fixture.input,
            "domain": self.pack_directory.name,
            "packs": self.pack_directory,
            "repo": self.temp_directory,
            "store": self.temp_directory / "store",
        }

    @cached_property
    def plan(self) -> Plan:
        return api.plan(**self.options)

    def check_input(self) -> Iterator[str]:
        throws = self.fixture.expect.throws
        try:
            first, second = _snapshot_plan(self.plan), _snapshot_plan(api.plan(**self.options))
        except InputError as error:
            if throws is None or throws not in str(error):
                yield f"the input was refused: {error}"
            return
        if throws is not None:
            yield f"the input was accepted, and should be refused with {throws!r}"
        if first != second:
            yield "two plans of one input differ: the source is not deterministic"
        stored: dict[str, Any] = {**self.options, "input": {"payload": self.plan.payload}}
        if _snapshot_plan(api.plan(**stored)) != first:
            yield "the input gives another plan once it has been stored, so a run could not be anchored again"

    def check_candidates(self) -> Iterator[str]:
        plan = self.plan
        yield from self._check_expected_values(
            candidates=len(plan.candidates),
            admitted=len(plan.candidates) - len(plan.excluded),
            paths=sorted(plan.subject.documents),
            excluded=dict(Counter(plan.excluded.values())),
            bounded=plan.pack.bounded,
            truncated=bool(plan.skipped),
        )
        for note in self.fixture.expect.notes:
            if not any(note in plan_note for plan_note in plan.notes):
                yield f"no note contains {note!r}; the notes are {list(plan.notes)}"

    def check_bundles(self) -> Iterator[str]:
        for bundle in self.plan.bundles:
            yield from (f"no rule's `match` covers {path}" for path in bundle.paths_without_rules)
            yield from self._check_excluded_text_leaks(
                f"the prompt of {bundle.id}", self.plan.build_review_prompt(bundle).user
            )

    def check_deterministic_findings(self) -> Iterator[str]:
        run, second_run = (api.review(**self.options, model="checks") for _ in range(2))
        if run.findings != second_run.findings:
            yield "two runs of `checks` differ"
        yield from self._check_expected_values(checks=sorted(finding.rule or "" for finding in run.findings))
        for finding in run.findings:
            if not finding.anchor.anchored:
                yield f"the check {finding.rule} at {finding.path} does not anchor: {finding.anchor.detail}"
            yield from self._check_excluded_text_leaks(f"the check {finding.rule}", finding.message)
        yield from self._check_coverage(run)

    def check_evidence_tools(self) -> Iterator[str]:
        for tool in self.plan.pack.tools:
            for arguments in self._generate_tool_arguments(tool):
                try:
                    with suppress(EvidenceError):
                        tool_result = tool.run(self.plan.subject, arguments)
                        if tool_result != tool.run(self.plan.subject, arguments):
                            yield f"{tool_result.provenance} gives two different answers"
                        yield from self._check_excluded_text_leaks(
                            tool_result.provenance, tool_result.render()
                        )
                except Exception as error:  # A pack is third-party code, and can raise any exception.
                    yield f"{tool.name}({arguments}) raised {error!r}; raise EvidenceError for a bad call"

    def check_anchors(self) -> Iterator[str]:
        claims = self.fixture.claims
        anchors = api.anchor(**self.options, findings=[labelled.claim for labelled in claims])
        for labelled, anchor in zip(claims, anchors, strict=True):
            expect = {"status": "anchored" if labelled.truth == "true" else "unanchored", "via": "anchorer"}
            expect |= {"tier": "relocation-ambiguous"} if labelled.truth == "ambiguous" else {}
            actual = anchor.model_dump(mode="json")
            for name, value in [*expect.items(), *labelled.expect.items()]:
                if not _matches_expected(actual[name], value):
                    mismatch = f"{name} is {actual[name]!r}, not {value!r}"
                    yield f"{_describe_claim(labelled)}: {mismatch}. {anchor.detail}"
                    break

    def check_probe_modes(self) -> Iterator[str]:
        contexts = build_mode_contexts(self.plan)
        for labelled in [*self.fixture.claims, *derive_claims(self.plan)]:
            anchors = {mode: anchor_claim(labelled.claim, context) for mode, context in contexts.items()}
            for mode, anchor in reversed(anchors.items()):
                outcome = labelled.classify_anchor(anchor)
                if outcome == "false anchor" or (outcome == "missed" and mode in REQUIRED_MODES):
                    explanation = anchor.fact or anchor.location or anchor.detail
                    yield f"{mode}, {outcome}: {_describe_claim(labelled)} ({anchor.tier}: {explanation})"
                    break
                if anchor.tier == "invalid-verdict":
                    yield f"{mode}: {_describe_claim(labelled)}: {anchor.detail}"
                    break

    def check_scripted_review(self) -> Iterator[str]:
        """Review with a scripted reviewer that reports every claim and a verifier that confirms each."""
        claims = self.fixture.claims if self.plan.bundles else []
        findings = [
            {**labelled.claim.model_dump(exclude_none=True), "severity": "high", "message": f"claim{number}"}
            for number, labelled in enumerate(claims)
        ]
        script = [
            (self.plan.build_review_prompt(bundle), {"findings": [] if index else findings})
            for index, bundle in enumerate(self.plan.bundles)
        ]
        raw_findings = self._run_scripted_review("reviewer", script, verifier="none").raised
        anchored = [item for item in raw_findings if item.anchor.anchored]
        for batch in (
            anchored[start : start + VERIFIER_BATCH_SIZE]
            for start in range(0, len(anchored), VERIFIER_BATCH_SIZE)
        ):
            prompt = build_verifier_prompt(self.plan, batch)
            yield from self._check_excluded_text_leaks("the verifier's prompt", prompt.user)
            for rule in self.plan.rules:
                if " ".join(rule.text.split()) in " ".join(prompt.system.split()):
                    yield f"the verifier is shown the rule {rule.name}, so it is not independent"
            verdicts = [{"finding": number + 1, "verdict": "confirmed"} for number in range(len(batch))]
            script.append((prompt, {"verdicts": verdicts}))
        run = self._run_scripted_review("both", script)
        dispositions = {index: finding.disposition for finding in run.findings for index in finding.raised}
        for index, labelled in enumerate(claims):
            if dispositions.get(index) != (expected := "kept" if labelled.truth == "true" else "deferred"):
                yield f"{_describe_claim(labelled)} ends as {dispositions.get(index, 'lost')}, not {expected}"
        yield from self._check_coverage(run)

    def _run_scripted_review(self, name: str, script: Iterable[tuple[Prompt, Any]], **settings: Any) -> Run:
        file = self.temp_directory / f"{name}.jsonl"
        replies = ((Request(prompt=prompt), Reply(text=json.dumps(reply))) for prompt, reply in script)
        write_recordings(file, (Recording.from_reply("conformance", *pair) for pair in replies))
        return api.review(**self.options, model=f"{REPLAY}{file}", progress=False, **settings)

    def _check_coverage(self, run: Run) -> Iterator[str]:
        if run.status != "complete":
            yield f"the run is {run.status}: {'; '.join(problem.reason for problem in run.problems)}"
        expected = {
            c.id: "excluded" if c.id in self.plan.excluded else "reviewed" for c in self.plan.candidates
        }
        if {candidate.id: candidate.outcome for candidate in run.candidates} != expected:
            yield "coverage does not show each admitted candidate as reviewed, and each other as excluded"

    def _check_expected_values(self, **actual: Any) -> Iterator[str]:
        for name, value in actual.items():
            if (expected := getattr(self.fixture.expect, name)) not in (None, value):
                yield f"{name}: expected {expected}, got {value}"

    def _generate_tool_arguments(self, tool: EvidenceTool) -> list[dict[str, Any]]:
        """Return arguments that name each candidate, excluded ones too, and some that match nothing."""
        words = ["", "no-such-id", "e"]
        for candidate in self.plan.candidates:
            words += [candidate.path, candidate.path.rpartition("/")[2]]
            words += [value for value in candidate.locator.values() if isinstance(value, str)]
        types = {
            name: tool.schema["properties"][name].get("type") for name in tool.schema.get("required", ())
        }
        calls = [
            {name: {"string": word, "array": [word]}.get(kind, 1) for name, kind in types.items()}
            for word in dict.fromkeys(words)
        ]
        return calls if types else calls[:1]

    @cached_property
    def _excluded_lines(self) -> dict[str, str]:
        """Map each line that occurs only in an excluded or unreadable candidate to the candidate's id."""
        plan = self.plan
        admitted = {candidate.id for bundle in plan.bundles for candidate in bundle.candidates}
        names = " ".join(f"{candidate.id} {candidate.path}" for candidate in plan.candidates)
        lines = {
            line.strip(): candidate.id
            for candidate in plan.candidates
            if candidate.id not in admitted and candidate.path not in plan.subject.documents
            for line in candidate.text.split("\n")
            if len(line.strip()) >= _MIN_LEAK_LENGTH and not contains_mask(line)
        }
        visible_text = names + "\n".join(document.text for document in plan.subject.documents.values())
        return {line: candidate_id for line, candidate_id in lines.items() if line not in visible_text}

    def _check_excluded_text_leaks(self, source_name: str, text: str) -> Iterator[str]:
        for line, candidate_id in self._excluded_lines.items():
            if line in text:
                yield f"{source_name} reveals the excluded candidate {candidate_id}: {line[:60]!r}"


def _snapshot_plan(plan: Plan) -> list[Any]:
    candidates = [(c.id, c.path, c.title, c.text, c.locator) for c in plan.candidates]
    return [candidates, plan.excluded, [plan.build_review_prompt(bundle) for bundle in plan.bundles]]


def _matches_expected(actual: Any, expected: Any) -> bool:
    """Compare two values. An expected locator may specify a subset of the fields."""
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        return all(actual.get(name) == value for name, value in expected.items())
    return bool(actual == expected)


def _describe_claim(labelled: LabelledClaim) -> str:
    claim = json.dumps(labelled.claim.model_dump(exclude_none=True), ensure_ascii=False)
    return f"the {labelled.truth} claim ({labelled.kind}) {claim[:300]}"
