"""The HTML viewer of model calls.

A call is a popover that any number of buttons open, so it needs no script and appears once in a view.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence

from markupsafe import Markup

from anvil.engine.model_call import ModelCall
from anvil.engine.text import format_count
from anvil.reporting.html import View, note, render_collapsed, render_definition_list, stack
from anvil.reporting.transcript_text import describe_call, get_displayed_usage, iter_sections


class CallViewer:
    """Renders buttons for `calls`, and then the popovers that those buttons open."""

    def __init__(
        self,
        calls: Sequence[ModelCall],
        select_finding_calls: Callable[[str], Sequence[ModelCall]] = lambda _: (),
        unavailable_reason: str = "",
    ) -> None:
        self.calls, self.unavailable_reason = calls, unavailable_reason
        self._select_finding_calls = select_finding_calls
        self._numbers = {id(call): number for number, call in enumerate(calls, 1)}
        self._linked_calls: dict[int, ModelCall] = {}
        self._id_prefix = f"anvil-{secrets.token_hex(4)}"  # A page can have several views of one run.

    def render_finding_buttons(self, finding_id: str) -> Markup:
        """Render a button for each call that concerns a finding. `render_popovers` must follow."""
        return self._render_buttons(self._select_finding_calls(finding_id) if self.calls else ())

    def _render_buttons(self, calls: Sequence[ModelCall]) -> Markup:
        """Render a button that opens each of `calls`, which are among the viewer's."""
        button = Markup('<button type="button" popovertarget="{}-call-{}" title="{}">{} #{}</button>')
        numbered = {self._numbers[id(call)]: call for call in calls}
        self._linked_calls |= numbered
        return Markup(" ").join(
            button.format(self._id_prefix, number, call.reviewer or call.model, call.role, number)
            for number, call in numbered.items()
        )

    def _render_call_list(self, limit: int = 50) -> View:
        """Tabulate up to `limit` calls, failed ones first."""
        displayed = sorted(self.calls, key=lambda call: call.error is None)[:limit]
        rows = [(self._render_buttons([call]), call, get_displayed_usage(call)) for call in displayed]
        text = "\n".join(
            f"{call.role} {call.bundle or call.label}: {call.error or 'answered'}" for call in displayed
        )
        footer = note(
            f"And {format_count(len(self.calls) - limit, 'more call')}. `anvil transcript` prints them all."
        )
        return stack(
            View.from_template("calls", text, rows=rows), footer if len(self.calls) > limit else None
        )

    def render_collapsed_call_list(self) -> View | None:
        """Render the list of calls collapsed, if there are any. `render_popovers` must follow."""
        title = format_count(len(self.calls), "model call")
        return render_collapsed(title, self._render_call_list()) if self.calls else None

    def render_call_table(self, title: str, limit: int = 50) -> View:
        """Render `title`, the list of calls and their popovers."""
        return stack(
            note(title), self._render_call_list(limit) if self.calls else None, self.render_popovers()
        )

    def render_popovers(self) -> View:
        """Render each call that has a button. A prompt that several of them share is rendered once."""
        sections = {number: list(iter_sections(call)) for number, call in self._linked_calls.items()}
        counts = Counter(s.text for call in sections.values() for s in call if s.kind == "prompt")
        shared_texts = [text for text, count in counts.items() if count > 1]
        calls = [
            (number, call.role, render_definition_list(describe_call(call)).body, sections[number])
            for number, call in self._linked_calls.items()
        ]
        return View.from_template(
            "call_popovers",
            "",
            prefix=self._id_prefix,
            calls=calls,
            shared={text: index for index, text in enumerate(shared_texts)},
        )
