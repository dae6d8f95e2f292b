"""The study's jobs as Slurm arrays. Each array task is this same pytest run, told its jobs."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

from fvbench.checkpoints import first_line
from fvbench.errors import Fatal
from fvbench.study.study import Job, Study

_ARRAYS = (("filter", "extract"), ("patch",), ("steer",))
"""The phases of each array in turn. Heads are chosen, over all tasks, between them."""
_DEFAULTS = {"job_name": "fvbench", "time": 240}


class _Work:
    def __call__(self, directory: str, arguments: list[str]) -> None:
        os.chdir(directory)
        if status := pytest.main(arguments):
            raise RuntimeError(f"pytest ended with status {int(status)}")

    def checkpoint(self, *arguments: Any) -> Any:
        """After preemption or a timeout the job is queued again, and resumes from the store."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, *arguments)


def run_on_slurm(
    study: Study, directory: Path, arguments: Sequence[str], announce: Callable[[Job, bool], None]
) -> None:
    jobs, failed = study.jobs(), set[str]()
    for phases in _ARRAYS:
        groups: dict[tuple[str, str], list[int]] = {}
        for index, job in enumerate(jobs):
            if job.phase in phases and job.model not in failed:
                groups.setdefault((job.model, job.task), []).append(index)
        commands = [[*arguments, f"--fv-jobs={','.join(map(str, g))}"] for g in groups.values()]
        submitted = _submit(study, directory, commands)
        try:
            for ((model, task), indices), remote in zip(groups.items(), submitted, strict=True):
                announce(jobs[indices[0]], False)
                if remote.exception():
                    failed.add(model)
                    name = f"Slurm job {remote.job_id} ({phases[-1]} {task} on {model})"
                    study.give_up(model, f"{name} failed; its log is {remote.paths.stdout}")
                for index in indices:
                    announce(jobs[index], True)
        except KeyboardInterrupt:
            for remote in submitted:
                remote.cancel(check=False)
            raise


def _submit(study: Study, directory: Path, commands: list[list[str]]) -> list[Any]:
    import submitit

    if not commands:
        return []
    try:
        executor = submitit.SlurmExecutor(study.store.folder.parent / "slurm", max_num_timeout=20)
        executor.update_parameters(**_DEFAULTS | study.design.suite.slurm, stderr_to_stdout=True)
        return list(executor.map_array(_Work(), [str(directory)] * len(commands), commands))
    except (RuntimeError, ValueError, OSError) as error:
        raise Fatal(f"cannot submit to Slurm: {first_line(error)}") from error
