"""Building a data set from the user's stored runs and labels."""

from pathlib import Path

from anvil.datasets.cases import Case, CaseResult
from anvil.engine.errors import InputError
from anvil.engine.records import hash_json
from anvil.engine.run import Run
from anvil.engine.settings import Settings
from anvil.store.database import STORE_FILE_NAME
from anvil.store.labels import Label, LabelStore, get_case_id
from anvil.store.store import Store, resolve_store_directory


def load_stored_labels(settings: Settings) -> list[Label]:
    """Load the labels in the user's store, without creating a store if none exists."""
    store_directory = resolve_store_directory(Path(), settings.store)
    if not (store_directory / STORE_FILE_NAME).is_file():
        return []
    with Store(store_directory) as store:
        return LabelStore(store).list_labels()


def load_labelled_runs(store_directory: Path) -> tuple[list[Case], list[CaseResult], list[Label]]:
    """Load each stored input that has a label, with each reviewer's latest run on it."""
    labels: list[Label] = []
    latest: dict[tuple[str, str], Run] = {}
    if (store_directory / STORE_FILE_NAME).is_file():
        with Store(store_directory) as store:
            labels = LabelStore(store).list_labels()
            labelled_cases = {label.case for label in labels}
            for row in store.list_runs() if labels else ():
                run = store.load_run(row["id"])
                if run.status != "failed" and (case := get_case_id(run)) in labelled_cases:
                    latest.setdefault((_format_reviewer_name(run), case), run)
    if not latest:
        raise InputError(
            f"No run in {store_directory} has a label. Label findings in the review notebook first."
        )
    cases = {
        # Revisions of one change touch the same paths, so grouping by paths keeps them on one side of a
        # split.
        id: Case(id=id, group=_hash_reviewed_paths(run), domain=run.domain, input=run.input, exhaustive=False)
        for (_, id), run in latest.items()
    }
    case_results = [CaseResult(name, case, run=run) for (name, case), run in latest.items()]
    return list(cases.values()), _shorten_reviewer_names(case_results), labels


def _hash_reviewed_paths(run: Run) -> str:
    return hash_json(sorted({candidate.path for candidate in run.candidates}), length=12)


def _format_reviewer_name(run: Run) -> str:
    provenance = run.provenance
    return f"{' + '.join(provenance.models)} ({hash_json(provenance.verifier, provenance.prompts, length=6)})"


def _shorten_reviewer_names(case_results: list[CaseResult]) -> list[CaseResult]:
    """Drop the prompt hash from each reviewer name whose models were used with only one configuration."""
    configurations: dict[tuple[str, str], set[str]] = {}
    for review in case_results:
        assert review.run
        configurations.setdefault((review.reviewer.rpartition(" (")[0], review.run.domain), set()).add(
            review.reviewer
        )
    ambiguous_models = {models for (models, _), names in configurations.items() if len(names) > 1}
    return [
        review
        if (models := review.reviewer.rpartition(" (")[0]) in ambiguous_models
        else CaseResult(models, review.case, run=review.run)
        for review in case_results
    ]
