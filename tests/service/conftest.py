import contextlib

import pytest

from tests.service.manager import Manager


@pytest.fixture
def service(project):
    with contextlib.closing(Manager(project)) as manager:
        yield manager
