"""Running a probe, in this process or on workers that share no disk with the caller."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anvil.engine.errors import InputError, validate_input
from anvil.filesystem import PathLike
from anvil.packs.loader import load_pack
from anvil.probing.diagnosis import ProbeRow, count_outcomes_by_mode, find_regressions
from anvil.probing.inputs import InputCollection, ProbeInput, select_gate_settings
from anvil.probing.result import ProbeResult
from anvil.probing.trials import Trial, run_trials
from anvil.sources.files import read_json
from anvil.sources.review_input import ReviewInput

type RemoteMap = Callable[
    [Callable[[SerializedProbeInput], list[Trial] | str], Iterable[SerializedProbeInput]],
    list[list[Trial] | str],
]
"""Applies a function to each item on a worker, and returns the results in order."""

_EXCLUDED_PREFIXES = (".", "__pycache__", "fixtures")
"""Name prefixes of the files and directories that a pack does not need at run time."""


@dataclass(frozen=True)
class SerializedProbeInput:
    """A probe input in a form that can be sent to a worker."""

    domain: str
    files: Mapping[str, bytes]
    """The files of a user's pack. It is empty for a built-in or installed pack."""
    fields: Mapping[str, Any]

    @classmethod
    def from_input(cls, probe_input: ProbeInput, pack_directories: Sequence[Path]) -> SerializedProbeInput:
        pack, plan = probe_input.pack, probe_input.plan
        files: dict[str, bytes] = {}
        if (directory := pack.directory) and any(
            directory.is_relative_to(user_directory.resolve()) for user_directory in pack_directories
        ):
            for name in (file.relative_to(directory) for file in directory.rglob("*") if file.is_file()):
                if not any(part.startswith(_EXCLUDED_PREFIXES) for part in name.parts):
                    files[name.as_posix()] = (directory / name).read_bytes()
        fields = {
            "review_input": ReviewInput(
                plan.review_input.name, plan.payload
            ),  # The plan's payload is masked.
            "settings": select_gate_settings(dict(probe_input.settings)),
            **{name: getattr(probe_input, name) for name in ("fixture_claims", "per_kind", "seed")},
        }
        return cls(pack.id, files, fields)

    def run_trials(self) -> list[Trial] | str:
        with TemporaryDirectory() as temp_directory:
            for name, content in self.files.items():
                file = Path(temp_directory, self.domain, name)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            return run_trials(ProbeInput(load_pack(self.domain, [Path(temp_directory)]), **self.fields))


def run_probe(
    inputs: InputCollection, baseline: Sequence[ProbeRow] | None = None, remote_map: RemoteMap | None = None
) -> ProbeResult:
    """Run the trials of every input, count their outcomes by domain, and compare them with `baseline`."""
    trials_by_domain: dict[str, list[Trial]] = {domain: [] for domain in inputs.domains}
    errors = dict(inputs.errors)
    remote_results = _run_remotely(inputs, remote_map) if remote_map else {}
    for index, probe_input in enumerate(inputs.probe_inputs):
        result = remote_results[index] if index in remote_results else run_trials(probe_input)
        if isinstance(result, str):
            errors.setdefault(probe_input.pack.id, result)
        else:
            trials_by_domain[probe_input.pack.id] += result
    rows = [
        row
        for name, trials in trials_by_domain.items()
        for row in count_outcomes_by_mode(name, trials, errors.get(name))
    ]
    return ProbeResult(
        rows,
        [trial for trials in trials_by_domain.values() for trial in trials],
        None if baseline is None else list(find_regressions(baseline, rows)),
    )


def _run_remotely(inputs: InputCollection, remote_map: RemoteMap) -> dict[int, list[Trial] | str]:
    """Return results by input index, except for inputs that read a repository or cannot be masked."""
    serialized: dict[int, SerializedProbeInput] = {}
    for index, probe_input in enumerate(inputs.probe_inputs):
        if probe_input.review_input.files is None:
            with suppress(Exception):  # The local run raises the same error, and reports it.
                serialized[index] = SerializedProbeInput.from_input(probe_input, inputs.pack_directories)
    return dict(
        zip(serialized, remote_map(SerializedProbeInput.run_trials, serialized.values()), strict=True)
    )


def read_baseline(baseline: ProbeResult | PathLike) -> list[ProbeRow]:
    if isinstance(baseline, ProbeResult):
        return list(baseline)
    rows = read_json(str(baseline))
    if isinstance(rows, dict):  # What `anvil report probe` writes.
        rows = rows.get("rows")
    if not (isinstance(rows, list) and rows):
        raise InputError(f"{baseline}: not a probe's result. Give a file that `anvil probe --save` wrote.")
    return [validate_input(ProbeRow, row, f"{baseline}: row {number}") for number, row in enumerate(rows, 1)]
