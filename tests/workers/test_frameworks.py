"""Jobs that use torch or TensorFlow, with no code for either in them."""

import os


def test_torch_runs_in_inference_mode_one_call_at_a_time_and_its_tensors_are_stored(project):
    project.job("""
        import threading, torch

        class Results(Job):
            key = "id"

            def preprocess(self, record):
                return torch.full((3,), float(record["id"]))

            def load_model(self, device):
                self.inside, self.buffer = threading.Lock(), torch.zeros(8, 3)
                return torch.nn.Parameter(torch.tensor(2.0))

            def infer(self, items):
                alone = self.inside.acquire(blocking=False)
                note("calls", f"{alone} {torch.is_inference_mode_enabled()}")
                note("lanes", threading.get_ident())
                time.sleep(0.005)
                rows = self.buffer[: len(items)].copy_(torch.stack(items) * self.model)
                self.inside.release()
                return [
                    {"vector": row, "bf16": row.bfloat16(), "more": [row[0].long(), row[None]]}
                    for row in rows
                ]
    """)
    project.records(128)
    run = project.run("--set", "device.streams=3", "--set", "device.batch_size=4")
    assert run.counts == {"stored": 128}
    assert set(project.notes("calls")) == {"True True"}
    assert len(set(project.notes("lanes"))) > 1
    for each in project.stored():
        twice = [2.0 * each["_id"]] * 3
        assert each["vector"].as_vector().data == each["bf16"].as_vector().data == twice
        assert each["more"] == [2 * each["_id"], [twice]]


def test_tensorflow_needs_no_torch_is_limited_and_has_its_overflows_split(project):
    project.write("hidden/torch.py", "raise ModuleNotFoundError('no torch', name='torch')")
    project.environment["PYTHONPATH"] += f"{os.pathsep}{project.folder / 'hidden'}"
    project.job("""
        def compute_threads():
            import tensorflow as tf

            tf.ones(2) + 1
            names = [each.read_text() for each in Path("/proc/self/task").glob("*/comm")]
            return names.count("tf_Compute\\n")

        class Results(Job):
            key = "id"

            def preprocess(self, record):
                note("pool_threads", compute_threads())
                return record

            def load_model(self, device):
                global tf
                import tensorflow as tf

                note("growth", os.environ["TF_FORCE_GPU_ALLOW_GROWTH"])
                return tf.Variable(2.0)

            def infer(self, items):
                ids = [float(item["id"]) for item in items]
                if len(items) > 3 or 17 in ids:
                    # A real overflow would first wait ten seconds for memory.
                    raise tf.errors.ResourceExhaustedError(None, None, "OOM")
                rows = tf.constant(ids)[:, None] * tf.ones(3) * self.model
                return [
                    {"vector": row, "bf16": tf.cast(row, tf.bfloat16), "first": row[0]}
                    for row in rows
                ]
    """)
    project.records(40)
    run = project.run("--set", "device.batch_size=16", "--set", "workers.preprocess=1", status=1)
    assert run.counts == {"stored": 39, "failed": 1}
    assert "batches are split" in run.stderr
    [failure] = project.failures()
    assert failure["key"] == 17
    assert "does not fit" in failure["error"] and "ResourceExhaustedError" in failure["error"]
    assert set(project.notes("growth")) == {"true"}
    assert set(project.notes("pool_threads")) == {"1"}
    for each in project.stored():
        twice = [2.0 * each["_id"]] * 3
        assert each["vector"].as_vector().data == each["bf16"].as_vector().data == twice
        assert each["first"] == twice[0]
