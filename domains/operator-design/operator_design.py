"""The operator-design pack: reviews the tests of each form (operator, backend, dtype, shape branch)."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from math import prod
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AliasChoices, Field, NonNegativeFloat, model_validator

from anvil.engine.text import format_fields, join_eliding_middle
from anvil.packs import (
    READ,
    SEARCH,
    Candidate,
    Enumeration,
    Fact,
    Input,
    Locator,
    Mismatch,
    Pack,
    Shape,
    anchor_claim,
)
from anvil.packs.tables import Table, unique

ANY = "any"
"""The only value of an axis that an operator does not declare."""
MAX_FORMS = 1_000_000
_EXACT_DTYPE = re.compile(r"(?i)(?:\w+\.)?(?:u?int\d*|[iu]\d+|bool|long)")


class Form(NamedTuple):
    signature: str
    backend: str
    dtype: str
    shape_branch: str

    def __str__(self) -> str:
        return f"{self.signature} on {self.backend}, {self.dtype}, {self.shape_branch} shape"


class Operator(Shape):
    name: str
    signature: str
    description: str = ""
    backends: list[str] = []
    dtypes: list[str] = []
    shape_branches: list[str] = []
    built: bool = True
    unbuilt_backends: list[str] = []
    deleted: bool = False
    binary: bool = False
    bytes: int | None = Field(default=None, validation_alias=AliasChoices("bytes", "generatedBytes"))

    @model_validator(mode="before")
    @classmethod
    def _default_signature_to_name(cls, data: Any) -> Any:
        return {"signature": data.get("name"), **data} if isinstance(data, dict) else data

    @cached_property
    def axes(self) -> list[dict[str, None]]:
        return [dict.fromkeys(axis or [ANY]) for axis in (self.backends, self.dtypes, self.shape_branches)]

    def iter_forms(self) -> Iterator[Form]:
        return (Form(self.signature, *values) for values in product(*self.axes))

    def declares_form(self, form: Form) -> bool:
        return all(value in axis for value, axis in zip(form[1:], self.axes, strict=True))


class Tolerance(Shape):
    atol: NonNegativeFloat | None = None
    rtol: NonNegativeFloat | None = None
    ulp: NonNegativeFloat | None = None


class Test(Shape):
    operator: str
    """The operator's signature, or its name if it is not overloaded."""
    backend: str = ANY
    dtype: str = ANY
    shape: str = Field(default=ANY, validation_alias=AliasChoices("shape", "shapeBranch"))
    tolerance: Tolerance | None = None
    asserted: bool = True
    skipped: bool = False
    notes: str = ""

    @property
    def tolerance_text(self) -> str:
        return format_fields(**dict(self.tolerance or ()))

    @property
    def display_text(self) -> str:
        state = "skipped" if self.skipped else "asserted" if self.asserted else "not asserted"
        return f"test ({'; '.join(filter(None, [state, self.tolerance_text or 'no tolerance', self.notes]))})"


class Registry(Input):
    operators: Annotated[list[Operator], unique("signature")] = []
    tests: list[Test] = []

    @model_validator(mode="after")
    def _validate_form_count_and_overloads(self) -> Self:
        if sum(prod(map(len, operator.axes)) for operator in self.operators) > MAX_FORMS:
            raise ValueError(f"operators: they have more than {MAX_FORMS:,} forms. Review them in parts")
        for index, test in enumerate(self.tests):
            if self.overload_counts[test.operator] > 1 and test.operator not in self.operators_by_signature:
                raise ValueError(
                    f"tests[{index}].operator: {test.operator} is overloaded. Give its signature"
                )
        return self

    @cached_property
    def operators_by_signature(self) -> Table[Operator]:
        return Table("operator with the signature", self.operators, by="signature")

    @cached_property
    def overload_counts(self) -> Counter[str]:
        return Counter(operator.name for operator in self.operators)

    @cached_property
    def tests_by_form(self) -> dict[Form, list[Test]]:
        """The tests of each form, including forms that no operator declares."""
        operators_by_name = {
            operator.name: operator for operator in self.operators
        } | self.operators_by_signature
        tested: dict[Form, list[Test]] = {}
        for test in self.tests:
            form = Form(test.operator, test.backend, test.dtype, test.shape)
            if operator := operators_by_name.get(test.operator):
                values = (ANY if ANY in axis else v for v, axis in zip(form[1:], operator.axes, strict=True))
                form = Form(operator.signature, *values)
            tested.setdefault(form, []).append(test)
        return tested

    def get_form_path(self, form: Form) -> str:
        name = self.operators_by_signature[form.signature].name
        return f"operator/{name if self.overload_counts[name] == 1 else form.signature}/{form.backend}"

    def format_tests(self, form: Form) -> str:
        return (
            join_eliding_middle([test.display_text for test in self.tests_by_form.get(form, ())]) or "no test"
        )


class FormExists(Locator[Registry]):
    fact = "form"
    prompt_description = "The operator is declared for this backend, dtype and shape branch."
    signature: str
    backend: str
    dtype: str
    shape_branch: str

    def recompute(self, data: Registry) -> Fact:
        form = Form(self.signature, self.backend, self.dtype, self.shape_branch)
        if not data.operators_by_signature[form.signature].declares_form(form):
            raise Mismatch(f"the registry does not declare {form}")
        consequence = self.check_and_describe(
            [test for test in data.tests_by_form.get(form, ()) if not test.skipped]
        )
        return Fact(data.get_form_path(form), f"{form}: {data.format_tests(form)}. {consequence}".strip())

    def check_and_describe(self, enabled_tests: list[Test]) -> str:
        """Return the consequence of the form's tests, or raise `Mismatch` if the fact does not hold."""
        return ""

    @classmethod
    def suspects(cls, data: Registry) -> Iterator[Self]:
        return (cls(**form._asdict()) for operator in data.operators for form in operator.iter_forms())


class UntestedForm(FormExists):
    fact = "untested"
    rule = "untested-form"
    prompt_description = "The form is declared, and no test of it runs."

    def check_and_describe(self, enabled_tests: list[Test]) -> str:
        if enabled_tests:
            raise Mismatch("a test of that form runs")
        return "Nothing runs this form, so it can break unseen."


class NoTolerance(FormExists):
    fact = "no-tolerance"
    rule = "missing-tolerance"
    prompt_description = "The form has tests, and none asserts its result within a stated tolerance."

    def check_and_describe(self, enabled_tests: list[Test]) -> str:
        if not enabled_tests:
            raise Mismatch("no test of that form runs: it is untested")
        if any(
            test.asserted and (test.tolerance_text or _EXACT_DTYPE.fullmatch(self.dtype))
            for test in enabled_tests
        ):
            raise Mismatch("a test of that form asserts a tolerance, or an exact result")
        return "No test asserts a tolerance, so its error is unbounded."


def list_forms(data: Registry) -> Enumeration:
    candidates, part = [], {"operators": data.operators, "tests": data.tests}
    for operator in data.operators:
        backend = None
        for form in operator.iter_forms():
            heading = (
                []
                if form.backend == backend
                else [f"{form.signature} on {form.backend}", operator.description]
            )
            backend, path = form.backend, data.get_form_path(form)
            line = f"{form.dtype}, {form.shape_branch}: {data.format_tests(form)}"
            candidates.append(
                Candidate(
                    id=f"{path}#{form.dtype}#{form.shape_branch}",
                    path=path,
                    text="\n".join(filter(None, [*heading, line])),
                    locator=FormExists(**form._asdict()).as_json(),
                    binary=operator.binary,
                    deleted=operator.deleted or not operator.built or backend in operator.unbuilt_backends,
                    size=operator.bytes,
                    part=part,
                )
            )
    undeclared_forms = [
        str(f)
        for f in data.tests_by_form
        if not ((declared := data.operators_by_signature.get(f.signature)) and declared.declares_form(f))
    ]
    notes = [
        f"Tests name forms that are not declared, and count for none: "
        f"{join_eliding_middle(undeclared_forms, '; ')}."
    ]
    return Enumeration(candidates, notes=notes if undeclared_forms else ())


pack = Pack(
    id="operator-design",
    title="Operator design",
    orientation="recall-first",
    format="operator-registry-and-tests",
    input=Registry,
    convention="operators/registry.json",
    source=list_forms,
    anchorer=anchor_claim,
    tools=[READ, SEARCH],
    locators=[FormExists, UntestedForm, NoTolerance],
    default_paths=(),
)
