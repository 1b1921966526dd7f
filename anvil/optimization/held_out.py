"""The held-out guard: the store records which candidates were evaluated on which held-out groups."""

import json
from collections.abc import Sequence

from anvil.engine.records import hash_json
from anvil.optimization.candidates import TrialNotRunError, hash_plan
from anvil.pipeline.planning import Plan
from anvil.pipeline.setup import open_settings, open_store

_CHECKPOINT_PREFIX = "held-out"


def register_held_out_evaluation(
    baseline: Plan,
    candidate: Plan,
    *,
    domain: str,
    candidate_name: str,
    groups: Sequence[str],
    allow_reuse: bool,
) -> int:
    """Record an evaluation, and return how many others previously used any of its `groups`.

    Repeating a recorded evaluation is always allowed. A new one on used groups requires `allow_reuse`.
    """
    evaluation_id = hash_json(hash_plan(baseline), hash_plan(candidate), list(groups))
    checkpoint_key, previous_count = f"{_CHECKPOINT_PREFIX}:{domain}", 0
    with open_store(None, open_settings()) as store:
        for previous_id, body in store.load_checkpoints(checkpoint_key).items():
            if previous_id == evaluation_id:
                return previous_count
            previous_count += not set(json.loads(body)["groups"]).isdisjoint(groups)
        if previous_count and not allow_reuse:
            raise TrialNotRunError(
                "The held-out cases have already judged another candidate, and choosing by them "
                'would flatter this one. Add new cases, or set final = "again" to look anyway.'
            )
        record = {"candidate": candidate_name, "groups": list(groups)}
        store.save_checkpoint(checkpoint_key, evaluation_id, json.dumps(record))
    return previous_count
