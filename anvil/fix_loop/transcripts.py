"""The model calls that concern one finding of a loop."""

from collections.abc import Callable, Sequence

from anvil.engine.model_call import ModelCall, select_finding_calls
from anvil.engine.run import Run
from anvil.fix_loop.records import Loop, TrackedFinding


def select_tracked_finding_calls(
    calls: Sequence[ModelCall], loop: Loop, item: TrackedFinding, load_run: Callable[[str], Run]
) -> list[ModelCall]:
    """Return the `calls` that raised, verified, reproduced, challenged or fixed `item`, in any round."""
    selected = {id(call) for call in calls if item.id in call.finding_keys}
    finding_ids = {item.finding.id, *(event.finding_id for event in item.events)}
    for round in loop.rounds:
        if item.id in round.raised:
            run = load_run(round.run)
            for finding in run.findings:
                if finding.id in finding_ids:
                    selected.update(map(id, select_finding_calls(calls, run, finding)))
    return [call for call in calls if id(call) in selected]
