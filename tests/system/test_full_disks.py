import random

import pytest

from tests.support import namespace


@pytest.fixture
def resize_disk(project):
    """Puts the state folder on a small disk, which only the project's commands see."""
    namespace.require(namespace.OWN_MOUNTS)
    project.state.mkdir()
    mount = "mount -t tmpfs -o mode=700 tmpfs state && echo mounted && exec sleep 600"
    holder = project.spawn(*namespace.OWN_MOUNTS, "sh", "-c", mount)
    holder.wait_until(lambda: "mounted" in holder.stdout)
    project.prefix = namespace.inside(holder, "mount")
    return lambda size: project.spawn("mount", "-o", f"remount,size={size}", project.state).finish()


def test_a_full_disk_under_the_state_folder_stops_the_run_clearly(project, resize_disk):
    project.job("class Results(Job): key = 'id'")
    chance = random.Random(0)
    project.records({"id": n, "noise": chance.randbytes(2000).hex()} for n in range(2000))
    resize_disk("1m")
    stderr = project.run(status=3).stderr
    assert "is full" in stderr and "Traceback" not in stderr
    resize_disk("100m")
    assert project.run().counts == {"stored": 2000}


def test_a_full_disk_under_the_private_server_stops_the_run_clearly(project, resize_disk):
    project.use_server(None)
    project.job("""
        class Results(Job):
            key = "id"

            def preprocess(self, record):
                return {"noise": os.urandom(2**18)}
    """)
    project.records(1200)
    resize_disk("400m")
    stderr = project.run(status=3).stderr
    assert "is full" in stderr and "Traceback" not in stderr
    resize_disk("2g")
    assert sum(project.run().counts.values()) == 1200
    assert project.run().counts == {"unchanged": 1200}
