"""Loading the model calls of a run or a loop."""

from typing import Unpack

from anvil.engine.errors import InputError
from anvil.engine.records import Finding
from anvil.engine.run import Run
from anvil.filesystem import PathLike
from anvil.pipeline.options import ReviewOptions
from anvil.pipeline.setup import open_store, open_user_settings
from anvil.reporting.result import Review
from anvil.reporting.transcript import Transcript
from anvil.store.store import Store
from anvil.store.transcripts import register_store
lazy from anvil.fix_loop.initialization import load_stored_loops


def transcript(
    run: Run | str = "latest",
    *,
    finding: Finding | str | None = None,
    repo: PathLike | None = None,
    **settings: Unpack[ReviewOptions],
) -> Transcript:
    """Load the model calls of a run or a loop: prompts, tool calls and results, raw replies and usage.

    Args:
        run: The result of a review or a loop, a run of an experiment, the id of a stored run or loop, a
            prefix of an id, or `latest`. If the latest run is a round of a loop, `latest` is that loop.
        finding: A finding, its id or a prefix of its id, to select only the calls that concern it.
        repo: The repository whose store has the id. The default is the working directory.
        **settings: `store` or `config`, to select another store.

    Returns:
        The transcript, in which secrets are masked. It displays as a viewer in a notebook.

    Raises:
        InputError: `run` or `finding` does not match exactly one, or the run has no transcript.

    Example:
        >>> import anvil
        >>> run = anvil.review(input={"diff": ""})
        >>> anvil.transcript("latest").id == run.id
        True
    """
    if isinstance(run, str):
        with open_store(repo, open_user_settings(repo, **settings)) as store:
            result = _load_stored_transcript(store, run)
    elif isinstance(run, Review) and run.loop is not None:
        result = Transcript.from_loop(run.loop)
    else:
        result = Transcript.from_run(run)
    if finding is None:
        return result
    return result.select_finding(finding if isinstance(finding, str) else finding.id)


def _load_stored_transcript(store: Store, id: str) -> Transcript:
    run_ids, loops = [row["id"] for row in store.list_runs()], load_stored_loops(store)
    if id == "latest":
        run_ids = run_ids[:1]
        if loops := [loop for loop in loops if any(round.run in run_ids for round in loop.rounds)][-1:]:
            run_ids = []
    else:
        run_ids = [run_id for run_id in run_ids if run_id.startswith(id)]
        loops = [loop for loop in loops if loop.id.startswith(id)]
    if (match_count := len(run_ids) + len(loops)) != 1:
        raise InputError(
            f"run: {match_count or 'no'} runs or loops in {store.directory} match {id!r}. "
            "`anvil.runs()` lists the runs."
        )
    if run_ids:
        return Transcript.from_run(store.load_run(run_ids[0]))
    register_store(loops[0].id, store)
    return Transcript.from_loop(loops[0])
