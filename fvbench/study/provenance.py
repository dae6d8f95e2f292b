"""What a run records beside its cases: models, tasks, settings, versions and hardware."""

import contextlib
import itertools
import os
import platform
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from fvbench.errors import Fatal, FvbenchError
from fvbench.results.records import (
    Extraction,
    Head,
    HeadMap,
    HeadOverlap,
    Instruction,
    ModelRecord,
    Results,
    TaskRecord,
)
from fvbench.study.cases import Cases, Slot, only_if_possible
from fvbench.study.design import Design
from fvbench.study.stages import Source, Stages
from fvbench.study.subject import code_fingerprint, version

_PACKAGES = ("fvbench", "torch", "transformers", "tokenizers", "vllm", "numpy")
_UNRECORDED = {"models", "tasks", "task_dirs", "corpus", "top_heads", "vllm", "slurm"}
"""Recorded elsewhere by content. These hold local paths, and a URL may hold a password."""


def empty_results(design: Design) -> Results:
    suite = design.suite
    versions = {name: found for name in _PACKAGES if (found := version(name))}
    return Results(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        profile=suite.profile,
        corpus=Path(suite.corpus).name,
        settings=suite.model_dump(mode="json", exclude=_UNRECORDED),
        versions={**versions, "python": platform.python_version(), "stages": code_fingerprint()},
        hardware={
            "system": f"{platform.system()} {platform.machine()}",
            "processor": _processor(),
            "cores": str(os.cpu_count()),
        },
        lineages=suite.models,
        tasks={
            name: TaskRecord(
                name=name,
                origin=task.origin,
                fingerprint=task.fingerprint,
                chance=task.chance,
                items=list(design.items[name].test),
            )
            for name, task in design.tasks.items()
        },
    )


def model_record(
    cases: Cases, presentations: Sequence[str], measured: Collection[tuple[str, str]]
) -> ModelRecord:
    """`measured` holds the (task, variant) pairs of this run; nothing more is computed."""
    stages, record = cases.stages, head_record(cases, presentations)
    maps = record.head_maps
    record.overlaps = [_overlap(stages, pair, maps) for pair in itertools.combinations(maps, 2)]
    for task in stages.design.tasks:
        with only_if_possible():
            record.copyable[task] = stages.tokens(task).copyable
        for source in stages.sources(task, presentations):
            has_vector = (task, source.presentation) in measured
            record.extractions.append(_scored_extraction(cases, source, has_vector))
    return record


def head_record(cases: Cases, presentations: Sequence[str]) -> ModelRecord:
    """The model's identity and its heads."""
    stages = cases.stages
    record = ModelRecord(
        name=stages.subject.name,
        weights=stages.subject.weights,
        dtype=stages.design.suite.dtype,
        filter=stages.subject.filter_name,
        **dict(stages.facts()),
    )
    for name in presentations:
        with only_if_possible():
            record.head_maps[name] = cases.localization.record(name)
    return record


def extraction(stages: Stages, source: Source, vector: Iterable[np.float32]) -> Extraction:
    successes, means = stages.successes(source), stages.means(source)
    twins = {} if source.presentation in stages.design.top_heads else stages.twins(source).stand_ins
    return Extraction(
        **source._asdict(),
        train_accuracy=successes.accuracy,
        prompts=len(means.used),
        disagreements=means.disagreements,
        instructions=[
            Instruction(text=text, accuracy=accuracy, twins=twins.get(text, {}))
            for text, accuracy in successes.instructions.items()
        ],
        vector=[float(str(value)) for value in vector],  # the shortest text for a float32
    )


def _scored_extraction(cases: Cases, source: Source, has_vector: bool) -> Extraction:
    stages = cases.stages
    try:
        vector: Iterable[np.float32] = []
        if has_vector:
            variant = stages.design.variants[source.presentation]
            slot = Slot(variant, stages.subject.name, source.length)
            vector = cases.measured(source.task, slot).vector
        record = extraction(stages, source, vector)
        return record.model_copy(update={"prompted": stages.prompted(source).right})
    except Fatal:
        raise
    except FvbenchError as reason:
        return Extraction(**source._asdict(), left_out=str(reason))


def _overlap(stages: Stages, pair: tuple[str, str], maps: dict[str, HeadMap]) -> HeadOverlap:
    shared = [head for head in maps[pair[0]].top if head in maps[pair[1]].top]
    per_task = [
        np.mean(cosines, axis=0)
        for task in stages.design.tasks
        if (cosines := _cosines(stages, task, pair, shared))
    ]
    averaged = np.mean(per_task, axis=0).tolist() if per_task else []
    return HeadOverlap(presentations=pair, shared=shared, cosines=averaged)


def _cosines(
    stages: Stages, task: str, pair: tuple[str, str], heads: list[Head]
) -> list[list[float]]:
    cosines = []
    for sources in itertools.product(*(stages.sources(task, [name]) for name in pair)):
        with only_if_possible():
            first, second = (stages.means(source).values for source in sources)
            lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
            every = (first * second).sum(-1) / np.maximum(lengths, 1e-30)
            cosines.append([float(every[head]) for head in heads])
    return cosines


def _processor() -> str:
    """On Linux, `platform.processor` gives the architecture at best."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()
