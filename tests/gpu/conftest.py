import json
import os
from pathlib import Path

import pytest

FAKES = Path(__file__).parent / "fakes"


@pytest.fixture
def plug_in(project):
    """Sets the fake GPUs that the project's commands see, also while they run."""
    file = project.folder / "gpus.json"
    project.environment.pop("CUDA_VISIBLE_DEVICES", None)
    project.environment["FAKE_GPUS"] = str(file)
    project.environment["PYTHONPATH"] += f"{os.pathsep}{FAKES}"

    def plug_in(*gpus, fault=""):
        project.write("gpus.next", json.dumps({"gpus": gpus, "fault": fault})).replace(file)

    return plug_in
