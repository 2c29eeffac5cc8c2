import pytest


@pytest.fixture
def project(project):
    """On the CPU, even on a host with a GPU: the references are float32."""
    project.environment["PIPELINE_DEVICE__USE"] = "cpu"
    return project
