"""What is particular to the Ray engine. The `engine` fixture runs the shared promises on it."""

import signal
import sys

import pytest

from tests.support import namespace
from tests.support.cluster import Cluster

JOB = """
    class Results(Job):
        key = "id"

        def infer(self, items):
            return [{"value": 2 * item["id"]} for item in items]
"""


@pytest.mark.slow
def test_with_no_address_it_starts_ray_and_each_engine_skips_the_others_work(project):
    namespace.require(namespace.OWN_NETWORK)
    project.prefix = namespace.OWN_NETWORK
    project.environment |= namespace.RAY_ENVIRONMENT
    project.use_server(None)
    project.job(JOB)
    project.records(10)
    project.run()
    project.records(20)
    assert project.run("--engine", "ray").counts == {"unchanged": 10, "stored": 10}
    assert project.run().counts == {"unchanged": 20}
    assert [each["value"] for each in project.cli("export").lines] == list(range(0, 40, 2))


def test_without_ray_the_flag_says_what_to_install(project):
    project.job(JOB)
    project.records(1)
    script = project.python(
        """
        import sys
        sys.modules["ray"] = None
        sys.argv[1:] = "run input.jsonl --engine ray".split()
        from pipeline.cli import main
        main()
        """,
        status=2,
    )
    assert '".[ray]"' in script.stderr


def test_the_daemon_runs_on_ray(project, one_node):
    one_node.serve(project)
    project.job(JOB)
    daemon = project.start("daemon")
    for count, counts in ((5, {"stored": 5}), (8, {"unchanged": 5, "stored": 3})):
        project.records(count)
        assert project.cli("submit", "input.jsonl", "--wait", "--json").counts == counts
    daemon.process.terminate()
    daemon.finish(0)


@pytest.mark.slow
def test_a_reload_gets_the_gpu_that_the_old_workers_had_reserved(project):
    project.job(JOB)
    project.records(5)
    with Cluster(2, gpus=1) as cluster:
        cluster.serve(project)
        daemon = project.start("daemon")
        daemon.wait_until(lambda: "Ready." in daemon.stderr, "the daemon")
        project.job(JOB.replace("2 *", "3 *"))
        daemon.process.send_signal(signal.SIGHUP)
        daemon.wait_until(lambda: "Reloaded." in daemon.stderr, "the reload")
        assert project.cli("submit", "input.jsonl", "--wait", "--json").counts == {"stored": 5}
        daemon.process.terminate()
        daemon.finish(0)
    assert [each["value"] for each in project.stored()] == [0, 3, 6, 9, 12]


@pytest.mark.slow
def test_a_run_finishes_while_another_program_has_reserved_every_core(project):
    project.job(JOB)
    project.records(2000)
    tenant_script = project.write(
        "tenant.py",
        "import os, ray, signal\n"
        "ray.init(os.environ['PIPELINE_RAY__ADDRESS'])\n"
        "ray.get(ray.util.placement_group([{'CPU': 2}]).ready())\n"
        "print('reserved', flush=True)\n"
        "signal.pause()\n",
    )
    with Cluster(2) as cluster:
        cluster.serve(project)
        tenant = project.spawn(sys.executable, tenant_script)
        tenant.wait_until(lambda: "reserved" in tenant.stdout, "the other program")
        assert project.run().counts == {"stored": 2000}


@pytest.mark.slow
def test_two_nodes_share_the_work_and_one_may_die(project):
    project.write("neighbour.py", "def double(n):\n    return 2 * n\n")
    project.job("""
        import neighbour

        class Results(Job):
            key = "id"

            def preprocess(self, record):
                note(f"node-{os.environ['TEST_NODE']}", neighbour.__file__)
                if not (HERE / "go").exists():
                    time.sleep(0.1)
                return {"value": neighbour.double(record["id"])}

            def infer(self, items):
                return items
    """)
    project.records(20_000)
    with Cluster(1, 1) as cluster:
        cluster.serve(project)
        assert "--uri" in project.run("--uri", "private", status=2).stderr
        run = project.start_run()
        run.wait_until(
            lambda: min(len(project.notes(f"node-{n}")) for n in (0, 1)) > 20, "work on both nodes"
        )
        assert project.notes("node-1")[0] != str(project.folder / "neighbour.py")
        cluster.kill_last_node()
        project.write("go", "")
        assert run.finish().counts == {"stored": 20_000}
    assert project.stored() == [{"_id": n, "value": 2 * n} for n in range(20_000)]
