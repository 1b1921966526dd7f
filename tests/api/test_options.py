"""The typed keyword arguments match the settings that they set."""

from typing import get_type_hints

import pytest

import anvil
from anvil.engine.settings import Budget, Price, Settings
from anvil.pipeline.options import BudgetOptions, PolicyOptions, PriceOptions, ReanchorOptions, ReviewOptions
from tests.support.repos import build_new_files_diff


@pytest.mark.parametrize(
    ("options_type", "record_type", "extra_keys"),
    [
        (ReviewOptions, Settings, {"config", "model"}),
        (BudgetOptions, Budget, set()),
        (PriceOptions, Price, set()),
        (PolicyOptions, anvil.Policy, set()),
    ],
)
def test_option_keys_equal_the_record_fields(options_type, record_type, extra_keys):
    assert get_type_hints(options_type).keys() == record_type.model_fields.keys() | extra_keys


def test_none_leaves_each_setting_unchanged():
    diff = build_new_files_diff({"a.py": "<<<<<<< HEAD\n"})
    run = anvil.review(input=diff, **dict.fromkeys(get_type_hints(ReviewOptions)))
    assert run.kept and run.settings == anvil.review(input=diff).settings
    assert anvil.reanchor(run, **dict.fromkeys(get_type_hints(ReanchorOptions))).findings == run.findings
    strict_run = run.decide(orientation="recall-first", min_severity="high")
    assert strict_run.decide(**dict.fromkeys(get_type_hints(PolicyOptions))).policy == strict_run.policy
