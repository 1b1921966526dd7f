"""The transcript of a run or a loop: its model calls, and the calls that concern each finding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import pydantic_core
lazy import polars as pl

from anvil.engine.errors import InputError, suggest_name
from anvil.engine.model_call import ModelCall, select_finding_calls
from anvil.engine.run import Run
from anvil.engine.text import escape_control_characters, escape_json_control_characters, format_count
from anvil.reporting.frames import build_calls_frame
from anvil.reporting.transcript_text import format_calls
from anvil.store.store import Store
from anvil.store.transcripts import get_store_directory, load_run_calls, load_run_judge_calls
lazy from anvil.fix_loop.records import Loop
lazy from anvil.fix_loop.transcripts import select_tracked_finding_calls
lazy from anvil.reporting.transcript_pages import CallViewer


@dataclass(frozen=True, repr=False)
class Transcript:
    """The model calls of a run or a loop, or those that concern one of its findings.

    Attributes:
        id: The id of the run or loop.
        calls: The calls, in the order that they began.
        finding_id: The id of the finding whose calls are selected, if any.
    """

    id: str
    calls: Sequence[ModelCall]
    _finding_ids: Sequence[str]
    _select_calls: Callable[[str], Sequence[ModelCall]] = field(compare=False)
    finding_id: str | None = None

    @classmethod
    def from_run(cls, run: Run) -> Transcript:
        """Load the transcript of `run`, with its judges' calls. Raise `InputError` if it has none."""
        calls = [*load_run_calls(run), *load_run_judge_calls(run)]
        findings = {finding.id: finding for finding in run.findings}
        return cls(run.id, calls, list(findings), lambda id: select_finding_calls(calls, run, findings[id]))

    @classmethod
    def from_loop(cls, loop: Loop) -> Transcript:
        """Load the transcript of all rounds of `loop`. Raise `InputError` if it has none."""
        if (directory := get_store_directory(loop.id)) is None:
            raise InputError(f"Loop {loop.id} has no transcript, because its store was temporary.")
        with Store(directory) as store:
            calls = store.transcripts.load_calls(loop_id=loop.id)
            if loop.rounds and not calls:
                load_run_calls(store.load_run(loop.rounds[0].run))  # Raises if it predates transcripts.
        items = {item.id: item for item in loop.items}

        @cache
        def load_run(id: str) -> Run:
            with Store(directory) as store:
                return store.load_run(id)

        def select_calls(id: str) -> list[ModelCall]:
            return select_tracked_finding_calls(calls, loop, items[id], load_run)

        return cls(loop.id, calls, list(items), select_calls)

    def select_finding(self, finding_id: str) -> Transcript:
        """Select the calls that raised and verified a finding, and in a loop those that acted on it.

        Args:
            finding_id: The finding's id, or a prefix of it.

        Returns:
            The transcript of those calls.

        Raises:
            InputError: `finding_id` does not match exactly one finding.

        Example:
            >>> import anvil
            >>> run = anvil.review(input="--- a/a.py\\n+++ b/a.py\\n@@ -0,0 +1 @@\\n+<<<<<<< HEAD\\n")
            >>> anvil.transcript(run).select_finding(run.findings[0].id).calls
            []
        """
        ids = self._finding_ids
        matches = [finding_id] if finding_id in ids else [id for id in ids if id.startswith(finding_id)]
        if len(matches) != 1:
            raise InputError(
                f"finding: {len(matches) or 'no'} findings of {self.id[:12]} match {finding_id!r}. "
                f"{suggest_name(finding_id, matches or ids)}".rstrip()
            )
        return replace(self, calls=self._select_calls(matches[0]), finding_id=matches[0])

    @property
    def headline(self) -> str:
        """The number of calls, and what they belong to."""
        finding = f"finding {self.finding_id} of " if self.finding_id else ""
        return f"{format_count(len(self.calls), 'model call')} for {finding}{self.id}."

    def to_text(self) -> str:
        """Format the transcript as `anvil transcript` prints it.

        Returns:
            Each call's prompt, tool calls, results and replies, with control characters escaped.

        Example:
            >>> import anvil
            >>> anvil.transcript(anvil.review(input="")).to_text()[:13]
            '0 model calls'
        """
        return escape_control_characters("\n\n".join([self.headline, *format_calls(self.calls)]))

    def to_json(self) -> str:
        """Serialize the transcript as `anvil transcript --format json` prints it.

        Returns:
            A JSON object with `id`, `finding_id` and `calls`.

        Example:
            >>> import anvil, json
            >>> json.loads(anvil.transcript(anvil.review(input="")).to_json())["calls"]
            []
        """
        document: dict[str, Any] = {"id": self.id, "finding_id": self.finding_id, "calls": self.calls}
        return escape_json_control_characters(pydantic_core.to_json(document, indent=2).decode())

    def frame(self) -> pl.DataFrame:
        """Convert the calls to a polars frame.

        Returns:
            One row for each call, with the columns of `Review.frame("calls")`.

        Example:
            >>> import anvil
            >>> anvil.transcript(anvil.review(input="")).frame().height
            0
        """
        return build_calls_frame(self.calls)

    def __repr__(self) -> str:
        return f"<Transcript: {self.headline}>"

    def _repr_html_(self) -> str:
        return CallViewer(self.calls).render_call_table(self.headline).html


def open_call_viewer(result: Run | Loop) -> CallViewer:
    """Return a viewer of the calls of `result`. If it has no transcript, the viewer has the reason."""
    try:
        transcript = Transcript.from_run(result) if isinstance(result, Run) else Transcript.from_loop(result)
    except InputError as error:
        return CallViewer([], unavailable_reason=str(error))
    return CallViewer(transcript.calls, lambda id: transcript.select_finding(id).calls)
