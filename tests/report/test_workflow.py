import subprocess
from pathlib import Path

from tests.report.runs import program

WORKFLOW = Path(__file__).parents[2] / "examples/leaderboard.yml"


def test_the_example_workflow_passes_actionlint():
    done = subprocess.run([program("actionlint"), WORKFLOW], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
