from tests.jobs.conftest import project  # noqa: F401
