"""Loading a data set: cases with known defects, and the reviewers and labels that belong to them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from unicodedata import normalize

import polars as pl

from anvil.datasets import formats
from anvil.datasets import public_benchmarks as public
from anvil.datasets.cases import Case, CaseResult, Variant, get_recording_path
from anvil.datasets.from_labels import load_labelled_runs
from anvil.datasets.importers import import_findings
from anvil.engine.errors import InputError, suggest_name, validate_input
from anvil.engine.records import hash_json
from anvil.engine.settings import Settings
from anvil.engine.specs import CHECKS, REPLAY
from anvil.engine.text import format_count
from anvil.filesystem import PathLike, get_bundled_directory, read_toml
from anvil.pipeline.options import Frame
from anvil.pipeline.setup import open_settings
from anvil.sources.table_loader import is_frame
from anvil.store.database import STORE_FILE_NAME
from anvil.store.labels import Label
from anvil.store.store import resolve_store_directory

type TableSource = PathLike | Frame | Sequence[Mapping[str, Any]]
"""Records in a file, a frame or a list of dictionaries."""
type DatasetSource = Dataset | PathLike | Frame | Sequence[Case | Mapping[str, Any]]
"""A data set, its name or path, or its cases."""

_BUILTIN_NAMES = ("bundled", "martian", "aacr", "labels")
_VARIANTS_FILE = "variants.toml"
_MODEL_WRITTEN_NOTE = (
    "These cases and their defects are model-written. They show how the tools work, and say little about "
    "which prompt suits your code."
)


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A list of cases, with the reviewers, findings and labels that belong to them.

    Args:
        cases: `Case` records, or dictionaries with the same fields.
        name: The name in reports and error messages.
        variants: The declared reviewers, by name. A recorded variant has the setting `models`.
        external_results: Reviews that were produced elsewhere.
        labels: Labels on findings, and missed defects.
        judge_decisions: For each of the publisher's judges, whether each reviewer found each defect.
        has_single_attribution: Each defect is credited to exactly one reviewer, so recall is a share of
            the total and agreement cannot be measured.
        notes: Caveats to display with the results.
        directory: The directory that the data set was loaded from.

    Raises:
        InputError: There are no cases, a case is invalid, or two cases have the same id.

    Example:
        >>> import anvil
        >>> len(anvil.Dataset([{"id": "a", "defects": [{"description": "The lock leaks."}]}]))
        1
    """

    cases: Sequence[Case]
    name: str = "the data set"
    variants: Mapping[str, Variant] = field(default_factory=dict)
    external_results: Sequence[CaseResult] = ()
    labels: Sequence[Label] = ()
    judge_decisions: pl.DataFrame | None = None
    has_single_attribution: bool = False
    notes: Sequence[str] = ()
    directory: Path | None = None

    if TYPE_CHECKING:
        # The generated constructor also accepts dictionaries, which `__post_init__` converts to cases.
        def __init__(
            self,
            cases: Sequence[Case | Mapping[str, Any]],
            name: str = ...,
            variants: Mapping[str, Variant] = ...,
            external_results: Sequence[CaseResult] = ...,
            labels: Sequence[Label] = ...,
            judge_decisions: pl.DataFrame | None = ...,
            has_single_attribution: bool = ...,
            notes: Sequence[str] = ...,
            directory: Path | None = ...,
        ) -> None: ...

    def __post_init__(self) -> None:
        cases: dict[str, Case] = {}
        for number, case_data in enumerate(self.cases, 1):
            case = validate_input(Case, case_data, f"{self.name}: case {number}")
            if case.id in cases:
                raise InputError(f"{self.name}: two cases have the id {case.id!r}. Use unique ids.")
            cases[case.id] = case
        if not cases:
            raise InputError(f"{self.name}: it has no cases. Add at least one.")
        for kind, names in (("id", cases), ("group", {case.group for case in cases.values()})):
            spellings: dict[str, str] = {}
            # Two spellings of one group could land on both sides of a split.
            for name in sorted(names):
                if (first := spellings.setdefault(normalize("NFKC", name).casefold().strip(), name)) != name:
                    raise InputError(
                        f"{self.name}: {kind}: {first!r} and {name!r} are equal when normalized. "
                        "Use one spelling."
                    )
        object.__setattr__(self, "cases", tuple(cases.values()))

    def __len__(self) -> int:
        return len(self.cases)

    @property
    def groups(self) -> list[str]:
        return sorted({case.group for case in self.cases})

    @property
    def domains(self) -> list[str]:
        return sorted({case.domain for case in self.cases})

    @property
    def frame(self) -> pl.DataFrame:
        """One row per case, with its defect count."""
        rows = [(case.id, case.group, case.domain, len(case.defects)) for case in self.cases]
        return pl.DataFrame(rows, ["case", "group", "domain", "defects"], orient="row")

    def select(self, *, domain: str | None = None, groups: Collection[str] | None = None) -> Self:
        """Select the cases of one domain, or of some groups.

        Args:
            domain: The pack's id. None selects every domain.
            groups: The group names. None selects every group.

        Returns:
            A data set with the selected cases and their findings and labels.

        Raises:
            InputError: No case matches.

        Example:
            >>> import anvil
            >>> anvil.load_dataset().select(domain="tech-doc").domains
            ['tech-doc']
        """
        if domain is not None and domain not in self.domains:
            raise InputError(
                f"{self.name} has no case of the domain {domain!r}. {suggest_name(domain, self.domains)}"
            )
        selected_groups = set(self.groups if groups is None else groups)
        cases = [
            case for case in self.cases if case.group in selected_groups and domain in (None, case.domain)
        ]
        ids = {case.id for case in cases}
        excluded_ids = {case.id for case in self.cases} - ids
        return replace(
            self,
            cases=cases,
            external_results=[review for review in self.external_results if review.case in ids],
            labels=[label for label in self.labels if label.case not in excluded_ids],
        )

    def split(self, held_out: float = 0.3, seed: int = 0) -> tuple[Self, Self]:
        """Split the cases by group. A group stays on the same side as the data set grows.

        Args:
            held_out: The expected fraction of groups to hold out.
            seed: Selects the held-out groups.

        Returns:
            The working data set and the held-out data set.

        Raises:
            InputError: `held_out` is not between 0 and 1, or one side would be empty.

        Example:
            >>> import anvil
            >>> working, held_out = anvil.load_dataset().split(0.3)
        """
        if not 0 < held_out < 1:
            raise InputError(f"held_out: expected a fraction between 0 and 1, such as 0.3, got {held_out!r}.")
        held_out_groups = {
            group for group in self.groups if int(hash_json(seed, group, length=8), 16) < held_out * 16**8
        }
        if not 0 < len(held_out_groups) < len(self.groups):
            raise InputError(f"{self.name}: {format_count(len(self.groups), 'group')} are too few to split.")
        return self.select(groups=set(self.groups) - held_out_groups), self.select(groups=held_out_groups)

    def with_findings(self, tool: str, findings: TableSource) -> Self:
        """Add another tool's findings as a reviewer.

        Args:
            tool: The reviewer's name.
            findings: A SARIF, JSON, JSON Lines or table file, a directory of them, a frame or a list.

        Returns:
            A copy of the data set with the new reviewer.

        Raises:
            InputError: The name is in use, or a finding is invalid or belongs to no case.

        Example:
            >>> import anvil
            >>> data = anvil.Dataset([{"id": "a"}]).with_findings("linter", [{"message": "Unused name."}])
        """
        if tool in {*self.variants, *(review.reviewer for review in self.external_results)}:
            raise InputError(f"{self.name} already has a reviewer called {tool!r}. Choose another name.")
        return replace(
            self, external_results=[*self.external_results, *import_findings(tool, findings, self.cases)]
        )

    def with_labels(self, labels: TableSource | Sequence[Label]) -> Self:
        """Add labels.

        Args:
            labels: A JSON Lines or table file, a frame or a list.

        Returns:
            A copy of the data set with the labels appended.

        Raises:
            InputError: A label is invalid or names an unknown case.

        Example:
            >>> import anvil
            >>> missed = {"case": "a", "label": "missed", "description": "The lock leaks."}
            >>> data = anvil.Dataset([{"id": "a"}]).with_labels([missed])
        """
        new_labels = formats.read_labels(labels, {case.id for case in self.cases})
        return replace(self, labels=[*self.labels, *new_labels])

    def write(self, path: PathLike) -> None:
        """Write the cases to a file.

        Args:
            path: The output file. Its suffix, `.jsonl` or `.csv`, selects the format.

        Raises:
            InputError: The suffix is unsupported, or the file cannot be written.

        Example:
            >>> import anvil
            >>> anvil.Dataset([{"id": "a"}]).write("cases.jsonl")
        """
        formats.write_cases(Path(path), self.cases)

    def __repr__(self) -> str:
        defects, clean_count = self.frame["defects"].sum(), (self.frame["defects"] == 0).sum()
        return (
            f"{self.name}: {format_count(len(self), 'case')} ({clean_count} clean) "
            f"in {format_count(len(self.groups), 'group')} "
            f"and {format_count(len(self.domains), 'domain')}, with "
            f"{format_count(int(defects), 'known defect')}"
        )


def load_dataset(
    dataset: DatasetSource = "bundled",
    data_dir: PathLike | None = None,
    *,
    judge: str | None = None,
    clones: PathLike | None = None,
    fetch: bool = False,
) -> Dataset:
    """Load a data set.

    Args:
        dataset: `bundled`, `martian`, `aacr`, `labels` (your labelled runs), a path, or a frame or list of
            cases.
        data_dir: A directory with clones of the public data sets. None downloads them.
        judge: Martian's judge: `opus` (the default), `sonnet` or `gpt`.
        clones: A directory of git repositories from which AACR's diffs are computed.
        fetch: Fetch missing commits from GitHub into `clones`.

    Returns:
        The data set.

    Raises:
        InputError: The data set does not exist, or one of its files is invalid.
        AnvilError: A download failed or has the wrong checksum.

    Example:
        >>> import anvil
        >>> anvil.load_dataset("bundled").name
        'the bundled benchmark'
    """
    if isinstance(dataset, Dataset):
        return dataset
    if isinstance(dataset, list | tuple) or is_frame(dataset):
        return Dataset(formats.read_cases(dataset))
    dataset = str(dataset)
    name, directory = dataset.lower(), None if data_dir is None else Path(data_dir).expanduser()
    if name == "martian":
        cases, external_results, judge_decisions, notes = public.load_martian(directory, judge or "opus")
        return Dataset(
            cases, "Martian", external_results=external_results, judge_decisions=judge_decisions, notes=notes
        )
    if name == "aacr":
        cases, external_results, notes = public.load_aacr(
            directory, None if clones is None else Path(clones).expanduser(), fetch
        )
        return Dataset(
            cases, "AACR", external_results=external_results, has_single_attribution=True, notes=notes
        )
    if name == "bundled":
        data = _load_dataset_from_path(get_bundled_directory("fixtures") / "benchmark")
        return replace(data, name="the bundled benchmark", notes=[_MODEL_WRITTEN_NOTE])
    path = Path(dataset).expanduser()
    if name == "labels" or (path / STORE_FILE_NAME).is_file():
        store = resolve_store_directory(Path(), open_settings().store) if name == "labels" else path
        cases, external_results, labels = load_labelled_runs(store)
        return Dataset(cases, "your labelled runs", external_results=external_results, labels=labels)
    if directory and not path.exists():
        path = directory / path
    if not path.exists():
        raise InputError(
            f"dataset: {dataset} is neither a file nor a data set. {suggest_name(name, _BUILTIN_NAMES)}"
        )
    return _load_dataset_from_path(path)


def _load_dataset_from_path(path: Path) -> Dataset:
    """Load a case file or a directory. A file called `cases` also loads adjacent labels and findings."""
    file = _find_file_by_stem(path, "cases") if path.is_dir() else path
    if file is None:
        raise InputError(f"{path}: found no cases.jsonl or cases.csv. Pass the path of the case file.")
    directory = file.parent.resolve()
    dataset = Dataset(
        formats.read_cases(file), str(path), variants=_load_variants(directory), directory=directory
    )
    if file.stem.lower() != "cases":
        return dataset
    if labels := _find_file_by_stem(directory, "labels"):
        dataset = dataset.with_labels(labels)
    for entry in sorted(directory.glob("findings/[!.]*")):
        dataset = dataset.with_findings(entry.name if entry.is_dir() else entry.stem, entry)
    return dataset


def _find_file_by_stem(directory: Path, stem: str) -> Path | None:
    files = [
        f
        for f in sorted(directory.iterdir())
        if f.stem.lower() == stem and f.suffix.lower() in formats.SUFFIXES
    ]
    if len(files) > 1:
        raise InputError(f"{directory}: found both {files[0].name} and {files[1].name}. Keep one.")
    return files[0] if files else None


def _load_variants(directory: Path) -> dict[str, Variant]:
    file = directory / _VARIANTS_FILE
    tables = read_toml(file) if file.is_file() else {}
    recorded = [recording.stem for recording in sorted(directory.glob("recordings/*.jsonl"))]
    return {
        name: _parse_variant(name, tables.get(name, {}), file) for name in dict.fromkeys([*tables, *recorded])
    }


def _parse_variant(name: str, table: Any, file: Path) -> Variant:
    source_name, directory = f"{file}: [{name}]", file.parent
    if not isinstance(table, dict) or Path(name).name != name:
        raise InputError(f"{file}: {name}: give each variant a [NAME] table, with no slash in its name.")
    description = str(table.pop("description", ""))
    validated = validate_input(Settings, table, source_name)

    def resolve_contained_paths(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(resolve_contained_paths, value))
        if isinstance(value, Path) and not (value := (directory / value).resolve()).is_relative_to(directory):
            raise InputError(f"{source_name}: {value} is outside the data set directory. Move it there.")
        return value

    def validate_offline_model_spec(spec: str) -> str:
        if spec.startswith(REPLAY):
            return f"{REPLAY}{resolve_contained_paths(Path(spec.removeprefix(REPLAY)))}"
        if spec not in (CHECKS, "none"):
            raise InputError(
                f"{source_name}: a data set may not choose {spec}. Pass that model when you run it."
            )
        return spec

    # A data set is untrusted input, so it must not select a program, an endpoint or code.
    if "packs" in table:
        raise InputError(f"{source_name}: a data set may not set packs. Pass them when you run it.")
    settings = {key: resolve_contained_paths(getattr(validated, key)) for key in table}
    if validated.verifier:
        settings["verifier"] = validate_offline_model_spec(validated.verifier)
    if "models" in table:
        settings["models"] = tuple(map(validate_offline_model_spec, validated.models))
    elif (recording := get_recording_path(directory, name)).is_file():
        settings["models"] = (f"{REPLAY}{recording}",)
    # A recorded variant must not inherit the verifier from the user's settings.
    if model_specs := [spec for spec in settings.get("models", ()) if spec != CHECKS]:
        settings.setdefault("verifier", model_specs[0])
    return Variant(name, description, is_isolated=True, **settings)
