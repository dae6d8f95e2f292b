"""What a run measured: the schema of results.json."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from fvbench.files import write_atomically
from fvbench.results.loading import load_record

Head = tuple[int, int]
Bits = Annotated[str, Field(pattern=r"^[01]+$")]
"""One character per test item, in the order of TaskRecord.items: "1" is right."""


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SweepPoint(Record):
    """Accuracy on the tuning items (training items that extraction did not use)."""

    layers: list[int]
    accuracy: float


class Measurement(Record):
    """One row of results.csv."""

    setting: Literal["zero-shot", "shuffled"]
    layer_rule: Literal["third", "tuned"]
    length: str = ""
    """Either "short" or "long" where the vector uses instructions."""
    source: str = ""
    """The model that a transferred vector comes from."""
    layers: list[int]
    """One layer, or one per vector; empty when each head is added at its own layer."""
    head_count: int
    scale: float = 1.0
    norm_ratio: float
    """Norm of what is added over the mean norm of the residual that it is added to."""
    steered: Bits
    unsteered: Bits
    prompted: Bits | None = None
    """Right under the vector's own presentation (under all of them, if it has several)."""
    whole_steered: Bits | None = None
    """The whole answer is generated greedily."""
    whole_unsteered: Bits | None = None
    sweep: list[SweepPoint] = []
    """Filled where the layer alone was tuned in this setting."""

    @property
    def key(self) -> tuple[str, str, str, str]:
        """Tells the measurements of one case apart."""
        return self.setting, self.layer_rule, self.length, self.source


class Case(Record):
    model: str
    task: str
    variant: str
    control: bool = False
    """Not expected to steer, so never failed for doing badly."""
    measurements: list[Measurement] = []
    left_out: list[str] = []
    """Why measurements are missing. A case with no measurements and no error is a skip."""
    error: str = ""
    protocol: dict[str, str] = {}
    """Data and settings by name, the weights aside. Cases are comparable where these are equal."""


class Instruction(Record):
    text: str
    accuracy: float
    twins: dict[str, list[str]] = {}
    """Its uninformative stand-ins, by kind."""


class Extraction(Record):
    """How one presentation of one task fared on one model."""

    task: str
    presentation: str
    length: str = ""
    left_out: str = ""
    train_accuracy: float | None = None
    prompts: int = 0
    """Successful prompts in the means."""
    disagreements: int = 0
    """Prompts that the filter passed and the Hugging Face model got wrong."""
    prompted: Bits | None = None
    """Test items that the model gets right under this presentation."""
    instructions: list[Instruction] = []
    vector: list[float] = []
    """The function vector of this presentation's top heads."""


class HeadMap(Record):
    """Where one presentation's effect lies, averaged over the suite's tasks."""

    search: Literal["exact", "screened", "file"]
    top: list[Head]
    bottom: list[Head] = []
    effects: list[list[float]] = []
    """[layers][heads]; empty when the top heads come from a file."""
    split_half_shared: int | None = None
    """Top heads shared by two halves of the uninformative prompts."""


class HeadOverlap(Record):
    """Two presentations side by side."""

    presentations: tuple[str, str]
    shared: list[Head]
    cosines: list[float]
    """Per shared head, the cosine of the two presentations' means, averaged over tasks."""


class ModelRecord(Record):
    name: str
    weights: str
    """A hub commit, or a digest of a folder's contents."""
    dtype: str
    layers: int
    heads: int
    bos_token: str | None = None
    filter: str
    executor: str = ""
    device: str = ""
    head_maps: dict[str, HeadMap] = {}
    """By presentation: "demo", "instruction" and any others in the suite."""
    overlaps: list[HeadOverlap] = []
    extractions: list[Extraction] = []
    copyable: dict[str, float] = {}
    """By task, the share of test items whose input starts with the target token."""


class TaskRecord(Record):
    name: str
    origin: str
    fingerprint: str
    chance: float
    items: list[tuple[str, str]]
    """The test items: input and answer."""


class Results(Record):
    format: Literal[1] = 1
    created: str
    profile: str
    corpus: str
    settings: dict[str, JsonValue]
    versions: dict[str, str]
    hardware: dict[str, str]
    lineages: list[list[str]]
    """Model names, the base model first. A model on its own is a lineage of one."""
    models: dict[str, ModelRecord] = {}
    """A model that failed to load has cases with errors but no record here."""
    tasks: dict[str, TaskRecord] = {}
    cases: list[Case] = []

    def rows(self) -> Iterator[tuple[Case, Measurement]]:
        return ((case, row) for case in self.cases for row in case.measurements)

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json() + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        """Read a results.json, or the one in a reports folder."""
        file = path / "results.json" if path.is_dir() else path
        return load_record(cls, file, "a results file of format 1")
