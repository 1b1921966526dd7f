"""The types and docstring examples of the loop and publishing functions, and of the result's methods."""

import inspect
import json

import pytest

import anvil
from anvil.api.loops import LoopOptions
from anvil.fix_loop.parameters import Parameters
from anvil.pipeline.options import ReviewOptions
from anvil.reporting.result import Review
from anvil.reporting.transcript import Transcript
from tests.support.docstrings import assert_example_passes
from tests.support.reviews import DIFF

LOOP_KEYS = ["loop", "clarity", "pushed", "posted"]
FUNCTIONS = [Review.to_json, Review.frame, Review.to_parquet, Review.decide]
FUNCTIONS += [Transcript.select_finding, Transcript.to_text, Transcript.to_json, Transcript.frame]


def test_loop_options_list_the_loop_parameters():
    assert LoopOptions.__optional_keys__ - ReviewOptions.__optional_keys__ == set(Parameters.model_fields)


def test_loop_and_aloop_have_the_same_signature():
    assert inspect.signature(anvil.loop) == inspect.signature(anvil.aloop)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_docstring_example_runs(function):
    assert_example_passes(function)


def test_only_a_loop_has_the_loop_keys_and_both_results_load_from_json():
    review, loop = anvil.review(input=DIFF), anvil.loop(input=DIFF, model="checks")
    assert list(json.loads(loop.to_json())) == [*json.loads(review.to_json()), *LOOP_KEYS]
    assert review.loop is None and not review.model_dump().keys() & set(LOOP_KEYS)
    for result in (review, loop):
        assert Review.model_validate_json(result.to_json()).to_json() == result.to_json()


def test_a_loop_cannot_be_decided_again_and_a_review_has_no_rounds():
    with pytest.raises(anvil.InputError, match="already acted on its decisions"):
        anvil.loop(input=DIFF, model="checks").decide(min_severity="high")
    with pytest.raises(anvil.InputError, match="no frame 'rounds'"):
        anvil.review(input=DIFF).frame("rounds")
