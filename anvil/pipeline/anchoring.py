"""P5: anchor claims with a pack's anchorer, and validate what it returns."""

from typing import Any

from anvil.engine.anchor_resolution import anchor_quote
from anvil.engine.masking import contains_secret, mask_secrets
from anvil.engine.records import PROTECTED, Anchor, Claim, Protected, RawFinding, Remark
from anvil.packs.context import Subject
from anvil.packs.loader import format_pack_exception
from anvil.pipeline.planning import Plan


def anchor_claim(claim: Claim, subject: Subject) -> Anchor:
    """Anchor `claim` with the pack's anchorer. An error or an invalid result refuses only this claim."""
    try:
        anchor = subject.pack.anchorer(claim, subject)
    except Exception as error:  # A pack is third-party code and can raise any exception.
        return Anchor.refused(
            "invalid-verdict", f"the anchorer raised {format_pack_exception(error, subject.pack.directory)}"
        )
    if not isinstance(anchor, Anchor):
        return Anchor.refused("invalid-verdict", f"the anchorer returned a {type(anchor).__name__}")
    if anchor.anchored and anchor.path not in subject.documents:
        return Anchor.refused("invalid-verdict", f"the anchorer named {anchor.path}, which was not admitted")
    return anchor


def parse_protected_subject(subject: str | None) -> Protected | None:
    """Return the protected subject that a model's `subject` text names, or None."""
    normalized_subject = (subject or "").replace("_", "-").replace(" ", "-")
    return next((name for name in PROTECTED if name == normalized_subject), None)


def get_rule_subject(plan: Plan, finding: Remark, anchor: Anchor) -> Protected | None:
    """Return the protected subject of the cited rule, if the rule applies to the finding's path."""
    rule = plan.rules_by_name.get(finding.rule or "")
    return rule.subject if rule and rule.subject and rule.applies_to(anchor.path or finding.path) else None


def mask_reviewer_reply(plan: Plan, reply: Any) -> Any:
    """Mask the JSON data of a reviewer's reply, except reviewed paths and quotes of the masked input.

    Out of its file, a line can look like a secret. If it is verbatim in the masked input, it contains none.
    """
    masked = mask_secrets(reply, set(plan.secrets), keep=plan.subject.documents)
    if masked is reply or not isinstance(reply, dict) or not isinstance(reply.get("findings"), list):
        return masked
    for entry, masked_entry in zip(reply["findings"], masked["findings"], strict=True):
        if not isinstance(entry, dict) or entry.get("quote") == masked_entry.get("quote"):
            continue
        path, quote = entry.get("path"), entry["quote"]
        if isinstance(path, str) and isinstance(quote, str):
            anchor = anchor_quote(Claim(path=path, quote=quote), plan.subject.corpus)
            if anchor.anchored or anchor.ambiguous_in:
                masked_entry["quote"] = quote
    return masked


def anchor_reviewer_finding(plan: Plan, finding: Remark, reviewer: str, bundle: str | None) -> RawFinding:
    """Mask the plan's secrets in a finding whose reply is already masked by pattern, and anchor it."""
    if plan.secrets and contains_secret(finding.model_dump(), plan.secrets):
        unmasked_path = {"path": finding.path} if plan.subject.corpus.get_document(finding.path) else {}
        finding = Remark.model_validate(mask_secrets(finding.model_dump(), set(plan.secrets)) | unmasked_path)
    anchor = anchor_claim(finding, plan.subject)
    subject = get_rule_subject(plan, finding, anchor) or parse_protected_subject(finding.subject)
    return RawFinding(reviewer=reviewer, bundle=bundle, remark=finding, anchor=anchor, protected=subject)
