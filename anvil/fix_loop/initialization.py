"""Building a new loop from parsed arguments, or finding the unfinished loop to resume."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from anvil.engine.errors import InputError
from anvil.engine.masking import mask_secrets
from anvil.engine.records import hash_json
from anvil.engine.settings import Settings
from anvil.engine.specs import CHECKS
from anvil.filesystem import PathLike, read_text
from anvil.fix_loop.arguments import ParsedArguments
from anvil.fix_loop.model_calls import get_role_models
from anvil.fix_loop.parameters import LARGE_DIFF_LINES, MODEL_ROLES, Parameters
from anvil.fix_loop.records import Loop, LoopTarget, PullRequestContext
from anvil.fix_loop.reproduction import validate_proof_runner
from anvil.fix_loop.reviewer_assignment import assign_reviewer_slots
from anvil.fix_loop.state_machine import get_next_step
from anvil.models.agents import find_agent_executable
from anvil.packs.contract import Pack
from anvil.packs.diffs import DIFF_FORMAT
from anvil.pipeline.planning import Plan, make_plan
from anvil.pipeline.setup import open_input, read_target_or_input
from anvil.sources.files import iter_json_lines, parse_json
from anvil.sources.git import Repository
from anvil.sources.review_input import ReviewInput
from anvil.sources.targets import read_target
from anvil.store.store import Store

CHECKPOINT_KIND = "loop"
_RESUME_KEY_RETRIES = 2
"""The value that represents the default `retries` in a resume key, as in stored keys."""


def configure_reviewers(
    loop: Loop, arguments: ParsedArguments, settings: Settings, directory: Path
) -> tuple[Loop, Settings]:
    """Return `loop` with validated parameters and reviewers, and the settings that they imply."""
    configured_models = settings.models if "models" in settings.model_fields_set else ()
    parameters, reviewer_slots, warnings = (
        arguments.parameters,
        assign_reviewer_slots(arguments, configured_models),
        list(arguments.warnings),
    )
    if configured_models and arguments.agent_mix:
        warnings.append("the configured models override the mix of agents")
    if parameters.protocol == "verdict" and CHECKS in configured_models:
        raise InputError("protocol: verdict needs models that vote, and `checks` is not a model. Remove it.")
    texts = {"request": parameters.request and read_request(parameters.request), "focus": parameters.focus}
    parameters = parameters.model_copy(update=mask_secrets(texts | {"verify_cmd": parameters.verify_cmd}))
    loop = loop.with_changes(
        preset=arguments.preset,
        parameters=parameters,
        pinned=arguments.pinned,
        seats=reviewer_slots,
        warnings=tuple(warnings),
    )
    changes: dict[str, Any] = {"models": tuple(reviewer_slot.model for reviewer_slot in reviewer_slots)}
    if "concurrency" not in settings.model_fields_set:
        changes["concurrency"] = max(settings.concurrency, 8 * len(reviewer_slots))
    if parameters.protocol == "verdict":  # A valid FAIL is kept on its own evidence.
        changes |= {"orientation": "recall-first", "calibration": None}
    settings = settings.model_copy(update=changes)
    for spec in (*settings.models, settings.verifier_spec, *get_role_models(loop, settings).values()):
        if spec and (agent := settings.resolve_model(spec).model.partition(":")[0]) in ("claude", "codex"):
            find_agent_executable(agent, directory)
    if parameters.proof_runner:
        repository = Repository.find_containing(directory)
        validate_proof_runner(parameters.proof_runner, repository.root if repository else None)
    return loop, settings


def read_request(text_or_path: str) -> str:
    """Return `text_or_path`, or the content of that file.

    A JSON transcript gives its user and assistant turns.
    """
    if not (os.path.isfile(text_or_path) or re.fullmatch(r"(?i)\S+\.(?:md|txt|jsonl?)", text_or_path)):
        return text_or_path
    text, suffix = read_text(Path(text_or_path)), Path(text_or_path).suffix.lower()
    if suffix in (".json", ".jsonl"):
        data = (
            parse_json(text, text_or_path)
            if suffix == ".json"
            else [item for _, item in iter_json_lines(text, text_or_path)]
        )
        try:
            turns = _format_transcript_turns(data.get("messages", data) if isinstance(data, dict) else data)
        except TypeError, AttributeError:
            turns = []
        if not any(turn.startswith("user: ") for turn in turns):
            example = '[{"role": "user", "content": "..."}]'
            raise InputError(
                f"{text_or_path}: the transcript has no user message. Use a list such as {example}."
            )
        return "\n\n".join(turns)
    if not text.strip():
        raise InputError(f"{text_or_path}: the request file is empty. Write the task in it.")
    return text


def _format_transcript_turns(entries: Any) -> list[str]:
    turns = []
    for entry in entries:
        message = next(
            (entry[key] for key in ("message", "payload") if isinstance(entry.get(key), dict)), entry
        )
        content = message.get("content") or ""
        text = content if isinstance(content, str) else "\n".join(part.get("text") or "" for part in content)
        if (role := str(message.get("role")).strip().lower()) in ("user", "assistant") and text.strip():
            turns.append(f"{role}: {text.strip()}")
    return turns


def open_target(
    parameters: Parameters, repo: Path | None, input: Any, options: dict[str, Any]
) -> tuple[Pack[Any], ReviewInput, Settings, tuple[str, ...]]:
    """Return the pack, the target, the settings as at the target's base, and the notes on those settings."""
    target_notes: set[str] = set()

    def read_review_input(
        pack: Pack[Any], target: Any, repo: PathLike | None, input: Any, settings: Settings
    ) -> ReviewInput:
        if parameters.applies_fixes and input is None and pack.format == DIFF_FORMAT:
            review_input = read_target(
                Repository.require_containing(Path(repo or ".")), target
            )  # Never the pull request's copy.
        else:
            review_input = read_target_or_input(pack, target, repo, input, settings)
        target_notes.update(review_input.notes)
        return review_input

    pack, review_input, settings = open_input(parameters.target, repo, input, read_review_input, **options)
    settings_notes = tuple(note for note in review_input.notes if note not in target_notes)
    review_input = replace(
        review_input, notes=tuple(note for note in review_input.notes if note in target_notes)
    )
    return pack, review_input, settings, settings_notes


def configure_target(
    loop: Loop,
    arguments: ParsedArguments,
    pack: Pack[Any],
    review_input: ReviewInput,
    settings: Settings,
    repo: Path,
    input: Any,
) -> tuple[Loop, Plan]:
    """Return `loop` with its target, and the review plan.

    The loop becomes read-only if the target cannot be fixed.
    """
    target, applies_fixes = loop.parameters.target, loop.parameters.applies_fixes
    read_only_reason = None
    if input is not None or pack.format != DIFF_FORMAT or not applies_fixes:
        read_only_reason = "a file given as input cannot be fixed"
    elif (head := Repository.require_containing(repo).resolve_commit("HEAD")) is None:
        read_only_reason = "the repository has no commit yet"
    elif review_input.commit not in (None, head):
        read_only_reason = f"{review_input.name} does not end at the commit that is checked out"
    elif get_role_models(loop, settings)["fixer"] is None:
        read_only_reason = "no model takes part, so nothing can write a fix"
    plan = make_plan(pack, review_input, settings)
    if not plan.bundles:
        message = f"{review_input.name}: there is nothing to review." if target or plan.candidates else None
        raise InputError(" ".join([message or "No target detected — nothing to review.", *plan.notes]))
    warnings = []
    if applies_fixes and read_only_reason:
        warnings.append(f"{read_only_reason} — forcing commit_mode=none")
        loop = force_read_only(loop, arguments)
    loop_target = _build_loop_target(plan)
    if loop_target.changed_lines > LARGE_DIFF_LINES:
        warnings.append(
            f"the diff has {loop_target.changed_lines:,} changed lines; "
            "reviewers are told to put impact first"
        )
    return loop.with_changes(place=loop_target, warnings=(*loop.warnings, *warnings)), plan


def force_read_only(loop: Loop, arguments: ParsedArguments) -> Loop:
    """Return the loop with `commit_mode="none"`, and one round unless `rounds` was given."""
    rounds = loop.parameters.rounds if "rounds" in arguments.explicit_names else 1
    return loop.with_changes(
        parameters=loop.parameters.model_copy(update={"commit_mode": "none", "rounds": rounds})
    )


def _build_loop_target(plan: Plan) -> LoopTarget:
    review_input, content_hash = plan.review_input, hash_json(plan.payload, plan.review_input.commit)
    hunks = (
        [hunk for file in getattr(plan.subject.data, "changes", ()) for hunk in file.hunks]
        if plan.pack.format == DIFF_FORMAT
        else []
    )
    return LoopTarget(
        name=review_input.name,
        base=review_input.base,
        paths=review_input.paths,
        start=content_hash,
        tip=content_hash,
        landed=content_hash,
        files=len({candidate.path for candidate in plan.candidates}),
        added=sum(hunk.passage.marks.count("+") for hunk in hunks),
        deleted=sum(hunk.passage.marks.count("-") for hunk in hunks),
    )


def load_stored_loops(store: Store) -> list[Loop]:
    """Return every loop in `store`, oldest first."""
    return [Loop.model_validate_json(body) for body in store.load_checkpoints(CHECKPOINT_KIND).values()]


def compute_resume_key(
    parameters: Parameters, settings: Settings, context: PullRequestContext, templates: dict[str, str]
) -> str:
    """Return the hash that identifies a request, without `allow_unread` and unused model configs."""
    specs = {*settings.models, settings.verifier, *(getattr(parameters, role) for role in MODEL_ROLES)}
    used_configs = {name: config for name, config in settings.model_configs.items() if name in specs}
    retries = _RESUME_KEY_RETRIES if settings.retries is None else settings.retries
    settings = settings.model_copy(update={"model_configs": used_configs, "retries": retries})
    records = (parameters, settings, context)
    return hash_json(
        [record.model_dump(mode="json", exclude={"allow_unread"}) for record in records], templates
    )


def find_resumable_loop(new_loop: Loop, stored_loops: list[Loop]) -> Loop | None:
    """Return the latest unfinished loop with the key of `new_loop`, if the code has not changed since."""
    new_target = new_loop.place
    for loop in reversed(stored_loops):
        old_target = loop.place
        valid_revisions = (
            (old_target.landed, old_target.tip) if old_target.delivery == "commits" else (old_target.start,)
        )
        if (
            loop.key == new_loop.key
            and get_next_step(loop) != "done"
            and new_target.start in valid_revisions
            and new_target.branch == old_target.branch
        ):
            return loop
    return None
