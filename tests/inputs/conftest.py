import pytest

from tests.inputs.reading import read_path


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Saves the content under that name, and reads it with the given `[input]` settings."""
    folder = tmp_path_factory.mktemp("inputs")

    def save_and_read(name, content, **settings):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_path(folder / name, **settings)

    return save_and_read
