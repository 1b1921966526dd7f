"""Masking secrets in what a model writes, where JSON escapes can hide a secret from the detectors."""

import json
import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from anvil.engine.masking import mask_secrets
from anvil.models.messages import Reply

_JSON_ESCAPE = re.compile(r'(?<!\\)\\+(u[0-9a-fA-F]{4}|["/bfnrt])|\\\\')


@dataclass(frozen=True)
class TextMasker:
    """Masks `secrets`, and any other secret that the detectors find."""

    secrets: frozenset[str] = field(repr=False)
    reviewed_paths: Container[str] = field(default=(), repr=False)

    def mask_data(self, data: Any) -> Any:
        """Mask text or JSON data, without decoding escapes."""
        return mask_secrets(data, set(self.secrets), keep=self.reviewed_paths)

    def mask_output(self, text: str) -> str:
        """Mask `text`, which can be JSON, prose or truncated JSON. Without a secret it is unchanged."""
        start, end = text.find("{"), text.rfind("}") + 1
        if 0 <= start < end:
            with suppress(ValueError, RecursionError):
                body = self._mask_json(text[start:end])
                return self._mask_prose(text[:start]) + body + self._mask_prose(text[end:])
        return self._mask_prose(text)

    def mask_reply(self, reply: Reply) -> Reply:
        """Mask every field except `native`. Return `reply` itself if it contains no secret."""
        fields = {
            "text": self.mask_output(reply.text),
            "reasoning": reply.reasoning and self.mask_output(reply.reasoning),
            "calls": tuple(
                call.model_copy(
                    update={
                        "name": self.mask_output(call.name),
                        "arguments": self.mask_output(call.arguments),
                    }
                )
                for call in reply.calls
            ),
            "sent_options": self.mask_data(reply.sent_options),
        }
        changes = {name: value for name, value in fields.items() if value != getattr(reply, name)}
        return reply.model_copy(update=changes) if changes else reply

    def _mask_json(self, text: str) -> str:
        """Mask the values of a JSON object. Raise `ValueError` if that might not mask all of `text`."""
        keys: set[str] = set()

        def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            if len(result := dict(pairs)) < len(pairs):
                raise ValueError("a duplicate key shadows a value")
            keys.update(result)
            return result

        data = json.loads(text, strict=False, object_pairs_hook=build_object)
        if self.mask_data(key_lines := "\n".join(keys)) != key_lines:
            raise ValueError("a key contains a secret")
        masked = self.mask_data(data)
        masked_text = text if masked is data else json.dumps(masked, ensure_ascii=False)
        # A string that contains JSON itself has a second level of escapes.
        return self._mask_prose(masked_text) if "\\\\u" in text or "\\\\/" in text else masked_text

    def _mask_prose(self, text: str) -> str:
        decoded = _JSON_ESCAPE.sub(_decode_escape, text)
        if decoded != text and (masked := self.mask_data(decoded)) != decoded:
            return str(masked)
        return text and str(self.mask_data(text))


def _decode_escape(match: re.Match[str]) -> str:
    character: str = json.loads(f'"\\{match[1]}"') if match[1] else "\\"
    return match[0] if "\ud800" <= character <= "\udfff" else character
