"""The reverse-engineering pack: reviews observations of artifacts.

An unverified observation is a conjecture.
"""

from collections.abc import Container, Iterator
from functools import cached_property
from typing import Annotated, Self

from anvil.engine.text import join_eliding_middle, truncate_to_line
from anvil.packs import (
    READ,
    SEARCH,
    Candidate,
    Enumeration,
    EvidenceTool,
    Fact,
    Input,
    Locator,
    Mismatch,
    Pack,
    Shape,
    Subject,
)
from anvil.packs.anchoring import make_attributing_anchorer
from anvil.packs.tables import Table, unique


class Artifact(Shape):
    id: str
    path: str = ""
    sha256: str = ""
    kind: str = ""
    obtained_by: str = ""
    authorisation: str = ""
    authorization: str = ""
    opaque: bool = False
    missing: bool = False

    @property
    def authorization_text(self) -> str:
        return (self.authorisation or self.authorization).strip()

    @property
    def label(self) -> str:
        details = [
            self.kind,
            self.obtained_by and f"obtained by: {truncate_to_line(self.obtained_by)}",
            f"authorisation: {truncate_to_line(self.authorization_text) or 'none'}",
        ]
        return f"{self.id} ({'; '.join(filter(None, details))})"


class Observation(Shape):
    id: str
    artifact_id: str
    steps: list[str] = []
    observed: str
    verified: bool = False

    @property
    def verification_status(self) -> str:
        return "verified" if self.verified else "unverified, so a conjecture"


class Notebook(Input):
    artifacts: Annotated[list[Artifact], unique("id")] = []
    observations: Annotated[list[Observation], unique("id")] = []

    @cached_property
    def artifacts_by_id(self) -> Table[Artifact]:
        return Table("artifact", self.artifacts)

    @cached_property
    def observations_by_id(self) -> Table[Observation]:
        return Table("observation", self.observations)

    @cached_property
    def observations_by_path(self) -> dict[str, Observation]:
        return {self.get_observation_path(observation): observation for observation in self.observations}

    def get_artifact(self, observation: Observation) -> Artifact:
        """Return the observation's artifact, or a placeholder if it is not listed."""
        return self.artifacts_by_id.get(observation.artifact_id) or Artifact(id=observation.artifact_id)

    def get_observation_path(self, observation: Observation) -> str:
        """Return a path under the artifact's path, so that the gate treats both the same."""
        return (
            f"{self.get_artifact(observation).path or f'artifact/{observation.artifact_id}'}/{observation.id}"
        )


class ObservationLocator(Locator[Notebook]):
    fact = "observation"
    prompt_description = "The observation was made on that artifact."
    artifact_id: str
    observation_id: str
    verified: bool | None = None

    def recompute(self, data: Notebook) -> Fact:
        observation = data.observations_by_id[self.observation_id]
        if observation.artifact_id != self.artifact_id:
            raise Mismatch(
                f"{observation.id} was made on {observation.artifact_id}, not on {self.artifact_id}"
            )
        return Fact(
            data.get_observation_path(observation),
            self.check_and_describe(observation, data),
            {"verified": observation.verified},
        )

    def check_and_describe(self, observation: Observation, data: Notebook) -> str:
        """Return the fact's statement. Subclasses raise `Mismatch` if their condition does not hold."""
        return (
            f"{observation.id} was made on {data.get_artifact(observation).label}, "
            f"and is {observation.verification_status}."
        )

    @classmethod
    def from_observation(cls, observation: Observation) -> Self:
        return cls(artifact_id=observation.artifact_id, observation_id=observation.id)

    @classmethod
    def suspects(cls, data: Notebook) -> Iterator[Self]:
        return map(cls.from_observation, data.observations)


class Conjecture(ObservationLocator):
    fact = "conjecture"
    rule = "conjecture"
    prompt_description = "The observation is not verified."

    def check_and_describe(self, observation: Observation, data: Notebook) -> str:
        if observation.verified:
            raise Mismatch(f"{observation.id} is verified")
        return (
            f"{observation.id} is unverified: it is a conjecture about {observation.artifact_id}, "
            "not a conclusion."
        )


class MissingSteps(ObservationLocator):
    fact = "no-steps"
    rule = "no-steps"
    prompt_description = "The observation lists no steps."

    def check_and_describe(self, observation: Observation, data: Notebook) -> str:
        if any(map(str.strip, observation.steps)):
            raise Mismatch(f"{observation.id} lists its steps")
        return (
            f"{observation.id} ({observation.verification_status}) lists no steps, so nobody can repeat it."
        )


class ArtifactLocator(ObservationLocator):
    """A defect of an artifact, reported once at its first admitted observation."""

    @classmethod
    def suspects_among(cls, data: Notebook, admitted: Container[str]) -> Iterator[Self]:
        first_by_artifact: dict[str, Observation] = {}
        for path, observation in data.observations_by_path.items():
            if path in admitted:
                first_by_artifact.setdefault(observation.artifact_id, observation)
        return map(cls.from_observation, first_by_artifact.values())


class UnknownArtifact(ArtifactLocator):
    fact = "unknown-artifact"
    rule = "unknown-artifact"
    prompt_description = "The observation's artifact is not listed."

    def check_and_describe(self, observation: Observation, data: Notebook) -> str:
        if observation.artifact_id in data.artifacts_by_id:
            raise Mismatch(f"{observation.artifact_id} is listed")
        return (
            f"{observation.id} ({observation.verification_status}) cites {observation.artifact_id}, "
            "which is not among the artifacts."
        )


class MissingAuthorization(ArtifactLocator):
    fact = "no-authorisation"
    rule = "no-authorisation"
    prompt_description = "The observation's artifact has no authorisation on record."

    def check_and_describe(self, observation: Observation, data: Notebook) -> str:
        if data.artifacts_by_id[observation.artifact_id].authorization_text:
            raise Mismatch(f"{observation.artifact_id} has an authorisation")
        return f"{observation.artifact_id} was analysed with no authorisation on record."


class MissingHash(ArtifactLocator):
    fact = "no-hash"
    rule = "no-hash"
    prompt_description = "The observation's artifact has no SHA-256."

    def check_and_describe(self, observation: Observation, data: Notebook) -> str:
        if data.artifacts_by_id[observation.artifact_id].sha256.strip():
            raise Mismatch(f"{observation.artifact_id} has a SHA-256")
        return f"{observation.artifact_id} has no SHA-256, so nobody can tell which build was observed."


def list_observations(data: Notebook) -> Enumeration:
    candidates = [
        Candidate(
            id=observation.id,
            path=data.get_observation_path(observation),
            title=(
                f"[{observation.id}, {observation.verification_status}, of {artifact.label}. "
                "The steps come first, then the result]"
            ),
            text="\n".join([*observation.steps, observation.observed]),
            locator=ObservationLocator.from_observation(observation).as_json(),
            key=artifact.path or artifact.id,
            binary=artifact.opaque or artifact.kind.lower() in ("opaque", "blob"),
            deleted=artifact.missing,
            part={"artifacts": data.artifacts, "observations": [observation]},
        )
        for observation in data.observations
        for artifact in [data.get_artifact(observation)]
    ]
    notes = ["Observations grow as exploration goes on: coverage counts these, not the artifacts' behaviour."]
    observed_ids = {observation.artifact_id for observation in data.observations}
    if unexplored := [artifact.id for artifact in data.artifacts if artifact.id not in observed_ids]:
        notes.append(f"Nothing has been observed yet of {join_eliding_middle(unexplored)}.")
    return Enumeration(candidates, notes=notes)


def list_artifact_observations(subject: Subject, artifact_id: str) -> Iterator[str]:
    for path, observation in subject.data.observations_by_path.items():
        if observation.artifact_id == artifact_id and path in subject.documents:
            yield f"{path} ({observation.verification_status}): {truncate_to_line(observation.observed)}"


OBSERVATIONS_TOOL = EvidenceTool(
    list_artifact_observations,
    name="observations",
    description="List what was observed of one artifact, and whether each is verified.",
)


pack = Pack(
    id="reverse-engineering",
    title="Reverse engineering",
    orientation="recall-first",
    format="artifact-and-observations",
    input=Notebook,
    convention="analysis/observations.json",
    source=list_observations,
    anchorer=make_attributing_anchorer(
        lambda data, path: ObservationLocator.from_observation(data.observations_by_path[path])
    ),
    tools=[READ, SEARCH, OBSERVATIONS_TOOL],
    locators=[
        ObservationLocator,
        Conjecture,
        MissingSteps,
        UnknownArtifact,
        MissingAuthorization,
        MissingHash,
    ],
    default_paths=(".git/",),  # Built, vendored and minified files are the usual targets of analysis.
    bounded=False,
)
