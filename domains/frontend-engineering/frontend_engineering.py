"""The frontend-engineering pack: reviews diff hunks together with bundle sizes and budgets."""

import re
from collections.abc import Container, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Self

from pydantic import NonNegativeInt, model_validator

from anvil.engine.errors import suggest_name
from anvil.engine.gate import DEFAULT_PATHS
from anvil.packs import READ, SEARCH, Enumeration, EvidenceTool, Fact, Locator, Mismatch, Pack, Subject
from anvil.packs.diffs import DIFF_FORMAT, DiffInput, list_hunks
from anvil.packs.lines import anchor_in_diff

# `build` and `out` match only with the subdirectory that a bundler creates in them.
BUILD_OUTPUT_PATHS = (
    *("*.js.map", "*.mjs.map", "*.ts.map", "*.chunk.js", "*.chunk.css", "**/build/static/", "**/out/_next/"),
    *(".svelte-kit/", ".output/", ".angular/", ".parcel-cache/", "storybook-static/", "lcov-report/"),
)
_STYLE_SUFFIXES = (".css", ".scss", ".sass", ".less", ".styl")
_PACKAGE_IMPORT = re.compile(r"""(?:\bfrom\s+|\bimport\s*\(?|\brequire\()["'][^./]""")
_MAX_LISTED_BUNDLES = 8


class FrontendChange(DiffInput):
    bundle_report: dict[str, NonNegativeInt] = {}
    """The size in bytes of each bundle, built with the change applied."""
    bundle_budgets: dict[str, NonNegativeInt] = {}
    """The maximum size in bytes of each bundle."""

    @model_validator(mode="after")
    def _validate_budget_names(self) -> Self:
        for name in sorted(self.bundle_budgets.keys() - self.bundle_report.keys()):
            raise ValueError(
                f"bundleBudgets: bundleReport has no {name!r}. {suggest_name(name, self.bundle_report)}"
            )
        return self

    @cached_property
    def adds_package_by_path(self) -> dict[str, bool]:
        """For each changed file, whether it adds a package import or is a `package.json`."""
        return {
            file.path: file.path.rpartition("/")[2] == "package.json"
            or any(
                r.mark == "+" and _PACKAGE_IMPORT.search(r.text) for h in file.hunks for r in h.passage.rows()
            )
            for file in self.changes
        }

    @cached_property
    def size_descriptions(self) -> dict[str, str]:
        """A description of each bundle's size and budget, largest first."""
        budgets = {name: f", against a budget of {budget:,}" for name, budget in self.bundle_budgets.items()}
        largest_first = sorted(self.bundle_report.items(), key=lambda item: -item[1])
        return {name: f"{name} is {size:,} bytes{budgets.get(name, '')}" for name, size in largest_first}


class BundleSize(Locator[FrontendChange]):
    fact = "bundle-size"
    prompt_description = "The size of a bundle, cited at the changed file that you hold to account for it."

    file: str
    bundle: str
    bytes: int | None = None

    def recompute(self, data: FrontendChange) -> Fact:
        if self.bundle not in data.bundle_report:
            raise Mismatch(f"the bundle report has no {self.bundle!r}")
        if self.file not in data.adds_package_by_path:
            raise Mismatch(f"the diff does not change {self.file}")
        statement = (
            f"The bundle {data.size_descriptions[self.bundle]}. The report does not say which files it holds."
        )
        return Fact(self.file, statement, {"bytes": data.bundle_report[self.bundle]})

    @classmethod
    def suspects(cls, data: FrontendChange) -> Iterator[Self]:
        return cls.suspects_among(data, data.adds_package_by_path)

    @classmethod
    def suspects_among(cls, data: FrontendChange, admitted: Container[str]) -> Iterator[Self]:
        """Yield each bundle once, at the first file that adds a package, or else at the first file."""
        files = [file for file in data.adds_package_by_path if file in admitted]
        if file := max(files, key=data.adds_package_by_path.__getitem__, default=None):
            yield from (cls(file=file, bundle=bundle) for bundle in data.bundle_report)


class OverBudget(BundleSize):
    fact = "over-budget"
    rule = "bundle-budget"
    prompt_description = "The bundle is larger than its budget."

    def recompute(self, data: FrontendChange) -> Fact:
        fact = super().recompute(data)
        if self.bundle not in data.bundle_budgets:
            raise Mismatch(f"{self.bundle} has no budget")
        if data.bundle_report[self.bundle] <= data.bundle_budgets[self.bundle]:
            raise Mismatch(data.size_descriptions[self.bundle])
        return fact


def list_bundle_sizes(subject: Subject) -> list[str]:
    return list(subject.data.size_descriptions.values())


BUNDLES_TOOL = EvidenceTool(
    list_bundle_sizes, name="bundles", description="List the built bundles with their sizes and budgets."
)


def list_hunks_with_bundle_sizes(data: FrontendChange) -> Enumeration:
    """Return the diff's hunks, with bundle sizes in the first title of each file that adds a package."""
    enumeration = list_hunks(data)
    sizes = "; ".join(list(data.size_descriptions.values())[:_MAX_LISTED_BUNDLES])
    candidates = [
        replace(hunk, title=f"{hunk.title} [bundles: {sizes}]")
        if sizes and hunk.id == f"{hunk.path}#1" and data.adds_package_by_path.get(hunk.path)
        else hunk
        for hunk in enumeration.candidates
    ]
    styles_only = bool(candidates) and all(hunk.path.endswith(_STYLE_SUFFIXES) for hunk in candidates)
    notes = ["Only style sheets changed, so no rule on rendering applies."] if styles_only else []
    return replace(enumeration, candidates=candidates, notes=[*enumeration.notes, *notes])


pack = Pack(
    id="frontend-engineering",
    title="Frontend engineering",
    orientation="precision-first",
    format=DIFF_FORMAT,
    input=FrontendChange,
    convention="changes/frontend.json",
    source=list_hunks_with_bundle_sizes,
    anchorer=anchor_in_diff,
    tools=[READ, SEARCH, BUNDLES_TOOL],
    locators=[BundleSize, OverBudget],
    default_paths=(*DEFAULT_PATHS, *BUILD_OUTPUT_PATHS),
    relocates=True,
)
