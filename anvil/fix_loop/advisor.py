"""The advisor, which decides how to proceed after two consecutive failed rounds."""

import re
from collections.abc import Sequence

from anvil.engine.masking import mask_secrets
from anvil.engine.merging import compute_message_similarity
from anvil.engine.replies import MalformedReplyError
from anvil.engine.text import wrap_in_code_fence
from anvil.fix_loop.ids import ID_PATTERN
from anvil.fix_loop.model_calls import MODEL_CALL_ERRORS, ModelCallContext
from anvil.fix_loop.records import AdvisorDecision
from anvil.fix_loop.votes import strip_emphasis
from anvil.models.messages import Prompt

_SECTION_LABELS = frozendict(
    {
        "verification": "Verification|核实结论",
        "root_cause": "Root cause|根因判断",
        "direction": "Next direction|下一步方向",
        "excluded": "Excluded|排除",
    }
)
_LABEL_PATTERN = re.compile(
    rf"(?im)^(?:\*\*)?(?:{'|'.join(f'(?P<{name}>{label})' for name, label in _SECTION_LABELS.items())})"
    r"(?:\*\*)?\s*[:：](?:\*\*)?"
)
_REPETITION_THRESHOLD = 0.9


def parse_advisor_decision(text: str, previous_decisions: Sequence[AdvisorDecision] = ()) -> AdvisorDecision:
    """Parse the advisor's reply. Raise `MalformedReplyError` if it is invalid or repeats a direction."""
    first_line, _, body = text.strip().partition("\n")
    decision = strip_emphasis(first_line).lower()
    if decision not in ("continue", "narrow", "stop"):
        raise MalformedReplyError("the first line must be continue, narrow or stop, and nothing else")
    labels = list(_LABEL_PATTERN.finditer(body))
    ends = [*(label.start() for label in labels[1:]), len(body)]
    sections = {
        str(label.lastgroup): body[label.end() : end].strip()
        for label, end in zip(labels, ends, strict=False)
    }
    excluded = ID_PATTERN.findall(sections.pop("excluded", ""))
    for name in list(_SECTION_LABELS)[:3]:
        if not sections.get(name):
            raise MalformedReplyError(
                f"the section {_SECTION_LABELS[name].partition('|')[0]} is missing or empty"
            )
    if decision != "stop" and any(
        compute_message_similarity(sections["direction"], previous.direction) >= _REPETITION_THRESHOLD
        for previous in previous_decisions
    ):
        raise MalformedReplyError(
            "that repeats earlier advice. Say why it did not work, and give a different direction"
        )
    return AdvisorDecision.model_validate({"decision": decision, "excluded": excluded, **sections})


async def request_advisor_decision(calls: ModelCallContext) -> AdvisorDecision | None:
    """Return the advisor's decision, or None if the call failed."""
    loop = calls.loop
    previous_decisions = [round.ruling for round in loop.rounds if round.ruling]
    rounds = [
        f"Round {round.number}: raised {', '.join(round.raised) or 'nothing'}; "
        f"fixes: {round.verification or 'none'}"
        for round in loop.rounds
    ]
    items = [item for item in loop.get_round_items(loop.rounds[-1]) if item.is_significant]
    parts = [
        f"The request:\n{wrap_in_code_fence(loop.parameters.request)}" if loop.parameters.request else "",
        f"The focus:\n{wrap_in_code_fence(loop.parameters.focus)}" if loop.parameters.focus else "",
        "Open in this round:",
        *map(calls.format_case, items),
        "\n".join(rounds),
        calls.render_history(),
    ]
    system = calls.render_prompt("advisor", again=bool(previous_decisions))
    prompt = Prompt(
        role="advise", label=f"round {len(rounds)}", system=system, user="\n\n".join(filter(None, parts))
    )
    try:
        return await calls.request_reply(
            calls.get_role_model("advisor"),
            prompt,
            lambda text: parse_advisor_decision(mask_secrets(text), previous_decisions),
            finding_keys=[item.id for item in items],
        )
    except MODEL_CALL_ERRORS as error:
        calls.problems.append(f"The advisor returned no decision in round {len(rounds)}: {error}")
        return None
