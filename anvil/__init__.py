"""anvil: review diffs and documents with LLMs, recompute where each finding points, measure the reviewers.

The imports are lazy, so `import anvil` loads no other module.
"""

lazy from anvil.api.listings import domains, runs
lazy from anvil.api.loops import aloop, load_loop, loop
lazy from anvil.api.publishing import post, to_github, to_markdown, to_sarif
lazy from anvil.api.reanchoring import reanchor
lazy from anvil.api.reviews import anchor, areview, asubmit, load_run, plan, review, submit, verifier_prompt
lazy from anvil.api.transcripts import transcript
lazy from anvil.datasets.cases import Variant
lazy from anvil.datasets.dataset import Dataset, load_dataset
lazy from anvil.engine.errors import AnvilError, InputError
lazy from anvil.engine.model_config import ModelConfig
lazy from anvil.engine.policy import Policy
lazy from anvil.engine.rules import Rule
lazy from anvil.evaluation.calibration import calibrate
lazy from anvil.evaluation.comparison import compare
lazy from anvil.evaluation.experiments import aexperiment, experiment, preview
lazy from anvil.lab.probing.probe import probe
lazy from anvil.lab.reports import report
lazy from anvil.lab.widgets.labelling import label
lazy from anvil.probing.conformance.scaffold import new_pack
lazy from anvil.probing.conformance.suite import check_pack

__all__ = [
    "AnvilError",
    "Dataset",
    "InputError",
    "ModelConfig",
    "Policy",
    "Rule",
    "Variant",
    "aexperiment",
    "aloop",
    "anchor",
    "areview",
    "asubmit",
    "calibrate",
    "check_pack",
    "compare",
    "domains",
    "experiment",
    "label",
    "load_dataset",
    "load_loop",
    "load_run",
    "loop",
    "new_pack",
    "plan",
    "post",
    "preview",
    "probe",
    "reanchor",
    "report",
    "review",
    "runs",
    "submit",
    "to_github",
    "to_markdown",
    "to_sarif",
    "transcript",
    "verifier_prompt",
]
