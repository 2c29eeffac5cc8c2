import contextlib

import pytest

from tests.remote.server import ChatServer


@pytest.fixture
def server(project):
    project.environment.pop("OPENAI_API_KEY", None)
    with contextlib.closing(ChatServer()) as server:
        yield server
