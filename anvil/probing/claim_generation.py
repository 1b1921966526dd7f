"""Generating claims for an input with no fixture: true ones from its candidates, false ones by mutation."""

from collections.abc import Iterable
from itertools import islice, pairwise, starmap
from random import Random

from anvil.pipeline.planning import Plan
from anvil.probing.claims import UNREPORTABLE_KIND, LabelledClaim
from anvil.probing.facts import LocatorClaimGenerator
from anvil.probing.quotes import QuoteClaimGenerator

PER_KIND = 20
_ATTEMPTS_PER_CLAIM = 10
"""Each attempt searches the input, so the number of attempts must not grow with the input's size."""


def derive_claims(plan: Plan, per_kind: int = PER_KIND, seed: int = 0) -> list[LabelledClaim]:
    """Generate up to `per_kind` claims of each kind and of each locator type, sampled with `seed`."""

    def take_claims(attempts: Iterable[LabelledClaim | None]) -> list[LabelledClaim]:
        return list(islice(filter(None, islice(attempts, per_kind * _ATTEMPTS_PER_CLAIM)), per_kind))

    random = Random(seed)
    quote_generator, locator_generator = (
        QuoteClaimGenerator(plan, random, per_kind * _ATTEMPTS_PER_CLAIM),
        LocatorClaimGenerator(plan, random),
    )
    claims = [
        labelled
        for generate_claim in quote_generator.claim_factories
        for labelled in take_claims(starmap(generate_claim, quote_generator.lines))
    ]
    claims += (
        take_claims(quote_generator.iter_prompt_line_claims())
        + take_claims(quote_generator.iter_excluded_text_claims())
        + take_claims(locator_generator.iter_candidate_facts())
    )
    for kind in plan.pack.locators:
        facts = take_claims(locator_generator.iter_true_facts(kind))
        true_claims = [labelled.claim for labelled in facts if labelled.kind != UNREPORTABLE_KIND]
        claims += facts + take_claims(
            starmap(locator_generator.make_absent_edge_claim, pairwise(true_claims))
        )
        for mutate in (
            locator_generator.make_wrong_id_claim,
            locator_generator.make_wrong_detail_claim,
            locator_generator.make_reversed_edge_claim,
            quote_generator.make_misattributed_quote_claim,
        ):
            claims += take_claims(map(mutate, true_claims))
    return list({labelled.id: labelled for labelled in claims}.values())
