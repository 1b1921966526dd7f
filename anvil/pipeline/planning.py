"""P0 to P3: build bundles and their prompts from an input, without calling a model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

from anvil.engine.anchor_resolution import Corpus
from anvil.engine.bundles import pack_bundles, split_candidate
from anvil.engine.calibration import Calibration, Provenance
from anvil.engine.documents import Candidate, Document
from anvil.engine.errors import InputError, suggest_name, validate_input
from anvil.engine.gate import Gate, has_secret_path
from anvil.engine.policy import Policy
from anvil.engine.replies import ReviewerReply
from anvil.engine.rules import Rule, override_rules, select_rules
from anvil.engine.schema import build_compact_schema
from anvil.engine.settings import Settings
from anvil.engine.text import escape_control_characters, format_count, wrap_in_code_fence
from anvil.models.instructions import ChangeSnapshot
from anvil.models.messages import Prompt
from anvil.packs.context import Subject
from anvil.packs.contract import Enumeration, Input, Pack
from anvil.packs.loader import PackError
from anvil.packs.locators import Locator
from anvil.packs.prompt_templates import Prompts
from anvil.packs.rule_loader import read_rules
from anvil.sources.base_settings import read_user_prompts
from anvil.sources.files import read_record
from anvil.sources.review_input import ReviewInput

_MAX_DELETED_PATHS = 40


@dataclass(frozen=True, eq=False)
class Bundle:
    """The candidates of one review request, and the rules that match their paths."""

    candidates: Sequence[Candidate]
    rules: Sequence[Rule]
    paths_without_rules: Sequence[str]
    """The bundle's paths that no rule matches."""

    @property
    def id(self) -> str:
        return self.candidates[0].id

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(candidate.path for candidate in self.candidates))

    @cached_property
    def text(self) -> str:
        lines = []
        for path, group in groupby(self.candidates, key=lambda candidate: candidate.path):
            lines.append(f"## {path}")
            lines += [text for candidate in group for text in (candidate.title, candidate.text) if text]
        return wrap_in_code_fence("\n".join(lines))


@dataclass(frozen=True, eq=False)
class Plan:
    """A review that is ready to run."""

    pack: Pack[Any]
    settings: Settings
    review_input: ReviewInput
    """The input without its payload, which is unmasked."""
    subject: Subject
    candidates: Sequence[Candidate]
    excluded: dict[str, str]
    """The gate predicate that excluded each candidate, by candidate id."""
    skipped: frozenset[str]
    """The ids of the candidates over the `max_candidates` limit."""
    bundles: Sequence[Bundle]
    rules: Sequence[Rule]
    prompts: Prompts
    policy: Policy
    notes: tuple[str, ...]
    secrets: frozenset[str] = field(repr=False)
    """The secret values in the input, which are also masked in findings. They are never stored."""

    def build_provenance(self, models: Sequence[str], verifier: str | None) -> Provenance:
        rules = {rule.name: rule.hash for rule in self.rules}
        return Provenance(
            models=tuple(models),
            verifier=verifier,
            model_configs=self.settings.describe_model_configs([*models, verifier]),
            prompts={self.pack.id: self.prompts.hash},
            rules=rules,
        )

    def build_review_prompt(self, bundle: Bundle, brief: str = "") -> Prompt:
        """Build the reviewer's prompt for `bundle`. `brief`, such as a lens, follows the reviewed text."""
        user = "\n\n".join(filter(None, [bundle.text, self._deleted_paths_notice, brief]))
        system = self.prompts.render_reviewer_prompt(bundle.rules)
        schema = _build_review_schema(tuple(self.pack.locators))
        return Prompt(role="review", label=bundle.id, system=system, user=user, reply_schema=schema)

    @cached_property
    def payload(self) -> dict[str, Any]:
        """The masked input, as JSON data."""
        data: Input = self.subject.input
        return data.payload()

    @cached_property
    def rules_by_name(self) -> dict[str, Rule]:
        return {rule.name: rule for rule in self.rules}

    @cached_property
    def bundle_documents_by_path(self) -> dict[str, Sequence[Document]]:
        """For each path, the numbered documents of the first bundle that contains the path."""
        documents, documents_by_path = self.subject.documents, dict[str, Sequence[Document]]()
        for bundle in reversed(self.bundles):
            paths = bundle.paths
            documents_by_path |= dict.fromkeys(
                paths, tuple(documents[path] for path in paths if documents[path].numbered)
            )
        return documents_by_path

    @cached_property
    def _deleted_paths_notice(self) -> str:
        paths = [c.path for c in self.candidates if self.excluded.get(c.id) == "deleted"]
        paths = [path for path in dict.fromkeys(paths) if path not in self.subject.documents]
        overflow_marker = ["and more"] if len(paths) > _MAX_DELETED_PATHS else []
        path_list = wrap_in_code_fence("\n".join(paths[:_MAX_DELETED_PATHS] + overflow_marker))
        return f"Deleted, and not shown:\n{path_list}" if paths else ""


@cache
def _build_review_schema(locators: tuple[type[Locator[Any]], ...]) -> dict[str, Any]:
    """Build the schema of a reviewer's reply. `locator` has the typed fields of all the pack's facts."""
    schema = build_compact_schema(ReviewerReply)
    finding = schema["properties"]["findings"]["items"]
    fields: dict[str, Any] = {
        "fact": {"type": "string", "enum": [locator_type.fact for locator_type in locators]}
    }
    for locator_type in locators:
        for name, field_schema in build_compact_schema(locator_type)["properties"].items():
            fields[name] = (
                field_schema
                if fields.get(name, field_schema) == field_schema
                else {"anyOf": [fields[name], field_schema]}
            )
    if locators:
        finding["properties"]["locator"] |= {"properties": fields, "required": ["fact"]}
    else:
        del finding["properties"]["locator"]
        finding["required"].insert(1, "quote")
    return schema


def make_plan(pack: Pack[Any], review_input: ReviewInput, settings: Settings) -> Plan:
    """Run stages P0 to P3 on `review_input`."""
    # P0: enumerate.
    secrets: set[str] = set()
    data, enumeration = _enumerate_candidates(pack, review_input, secrets)
    # P1: gate.
    gate = _build_gate(pack, settings)
    admitted, excluded, skipped = _gate_candidates(
        enumeration.candidates, gate, review_input, settings.max_candidates
    )
    # P2: bundle.
    parts = {c.id: split_candidate(c, settings.bundle_chars) for c in admitted}
    groups = pack_bundles([part for c in admitted for part in parts[c.id]], settings.bundle_chars)
    # P3: select rules.
    rules = _load_rules(pack, settings)
    bundles = [Bundle(group, *select_rules(rules, (c.path for c in group))) for group in groups]

    workspace = _open_workspace(review_input, enumeration.candidates, gate, secrets)
    corpus = Corpus(_build_documents(admitted, enumeration, workspace))
    notes = [*review_input.notes, *enumeration.notes]
    if skipped:
        notes.append(f"max_candidates cut {format_count(len(skipped), 'candidate')}, which nobody reviewed.")
    if not admitted:
        notes.append("Nothing is left to review after the gate." if excluded else "The input is empty.")
    is_numbered = any(document.numbered for document in corpus.documents.values())
    return Plan(
        pack=pack,
        settings=settings,
        review_input=replace(review_input, name=escape_control_characters(review_input.name), payload=None),
        subject=Subject(pack, corpus, candidates=enumeration.candidates, input=data, workspace=workspace),
        candidates=[part for c in enumeration.candidates for part in parts.get(c.id, [c])],
        excluded=excluded,
        skipped=frozenset(candidate.id for candidate in skipped),
        bundles=bundles,
        rules=rules,
        prompts=Prompts(pack, _load_prompt_overrides(settings), numbered=is_numbered),
        policy=make_policy(pack, settings),
        notes=tuple(notes),
        secrets=frozenset(secrets),
    )


def make_policy(pack: Pack[Any], settings: Settings) -> Policy:
    calibration = settings.calibration
    if isinstance(calibration, Path):
        calibration = read_record(Calibration, calibration)
    orientation = settings.orientation or pack.orientation
    return Policy(orientation=orientation, min_severity=settings.min_severity, calibration=calibration)


def _enumerate_candidates(
    pack: Pack[Any], review_input: ReviewInput, secrets: set[str]
) -> tuple[Input, Enumeration]:
    """Validate and mask the input, and list its candidates. Masked values are added to `secrets`."""
    data: Input = validate_input(pack.input, review_input.payload, review_input.name)
    try:
        data = data.masked(secrets)
        enumeration = pack.source(data)
        if secret_candidates := [
            c for c in enumeration.candidates if has_secret_path(c) or _is_encrypted(c, review_input)
        ]:
            data = data.without(secret_candidates)
            enumeration = pack.source(data)
    except InputError as error:
        raise InputError(f"{review_input.name}: {error}") from None
    id_counts = Counter(candidate.id for candidate in enumeration.candidates)
    if len(id_counts) < len(enumeration.candidates):
        duplicate_id = id_counts.most_common(1)[0][0]
        raise PackError(
            f"{review_input.name}: {pack.id} lists the candidate {duplicate_id} twice. "
            "Give each a distinct id."
        )
    return data, enumeration


def _build_gate(pack: Pack[Any], settings: Settings) -> Gate:
    extensions = settings.extensions or pack.extensions
    return Gate(
        settings.exclude, settings.include, extensions, pack.default_paths, settings.max_bytes, pack.admits
    )


def _gate_candidates(
    candidates: Sequence[Candidate], gate: Gate, review_input: ReviewInput, max_candidates: int
) -> tuple[list[Candidate], dict[str, str], list[Candidate]]:
    """Return the admitted candidates, each excluded id's predicate, and those over `max_candidates`."""
    excluded = {
        c.id: str(predicate)
        for c in candidates
        if (predicate := "secret" if _is_encrypted(c, review_input) else gate.get_exclusion_reason(c))
    }
    admitted = [candidate for candidate in candidates if candidate.id not in excluded]
    return admitted[:max_candidates], excluded, admitted[max_candidates:]


def _open_workspace(
    review_input: ReviewInput, candidates: Sequence[Candidate], gate: Gate, secrets: set[str]
) -> ChangeSnapshot | None:
    """Return the gated and masked files that evidence tools read, or None if the input has no files."""
    if not review_input.files:
        return None
    secret_paths = review_input.secret_paths | {c.path for c in candidates if has_secret_path(c)}
    return ChangeSnapshot(review_input, review_input.files, gate, secret_paths, frozenset(secrets))


def _is_encrypted(candidate: Candidate, review_input: ReviewInput) -> bool:
    return candidate.path in review_input.secret_paths or candidate.old_path in review_input.secret_paths


def _build_documents(
    admitted: Sequence[Candidate], enumeration: Enumeration, workspace: ChangeSnapshot | None
) -> list[Document]:
    """Return a document for each admitted path: the pack's own, or else its candidates' text."""
    texts: dict[str, dict[str, None]] = {}
    for candidate in admitted:
        texts.setdefault(candidate.path, {})[candidate.text] = None
    pack_documents = [document for document in enumeration.documents if document.path in texts]
    for document in pack_documents:
        texts.pop(document.path, None)
    documents = pack_documents + [Document.of_text(path, "\n".join(parts)) for path, parts in texts.items()]
    if workspace is None:
        return documents
    return [replace(d, load_full_document=partial(workspace.document, d.path)) for d in documents]


def _load_rules(pack: Pack[Any], settings: Settings) -> list[Rule]:
    """Return the pack's rules after applying the `rules` and `without_rules` settings."""
    user_rules = [
        rule
        for source in settings.rules
        for rule in ([source] if isinstance(source, Rule) else read_rules(source))
    ]
    names = {rule.name for rule in (*pack.rules, *user_rules)}
    for name in set(settings.without_rules) - names - {"*"}:
        raise InputError(f"without_rules: {pack.id} has no rule {name!r}. {suggest_name(name, names)}")
    builtin = () if "*" in settings.without_rules else pack.rules
    return override_rules(builtin, user_rules, settings.without_rules)


def _load_prompt_overrides(settings: Settings) -> dict[str, str]:
    file_prompts = read_user_prompts(settings)
    inline = {"review": settings.review_prompt, "verify": settings.verify_prompt}
    return file_prompts | {name: text for name, text in inline.items() if text is not None}
