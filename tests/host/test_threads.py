import os

import pytest

from pipeline.host import threads
from pipeline.models.cpu import runtime


def become_a_child(monkeypatch, count):
    monkeypatch.setattr(os, "environ", threads.limited_environment(count))


def test_a_limit_that_we_set_for_a_child_is_not_the_users(monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "5")
    become_a_child(monkeypatch, 1)
    assert os.environ["OMP_NUM_THREADS"] == "1" and threads.users_count(threads.TORCH) is None
    become_a_child(monkeypatch, 8)
    assert os.environ["OMP_NUM_THREADS"] == "8"
    assert threads.users_variables() == {"RAYON_NUM_THREADS": "5"}
    os.environ["MKL_NUM_THREADS"] = "3"  # As a job's module may.
    assert threads.users_count(threads.TORCH) == 3


def test_no_variable_of_ours_overrides_the_users_openmp_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    become_a_child(monkeypatch, 1)
    assert os.environ["OMP_NUM_THREADS"] == "3" and os.environ["RAYON_NUM_THREADS"] == "1"
    assert not {"MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"} & os.environ.keys()


@pytest.mark.parametrize(("value", "count"), [("4,2", 4), ("", None), ("0", None), ("all", None)])
def test_only_a_positive_number_counts(monkeypatch, value, count):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert threads.users_count(threads.BLAS) == count


def test_a_lane_gives_torch_the_users_number(monkeypatch):
    from pipeline.workers.runtimes.torch import TorchRuntime, torch

    counts = []
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    lane = TorchRuntime(on_gpu=False, memory_fraction=1, as_arrays=True)
    lane.use_threads(2)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    lane.use_threads(2)
    assert counts == [2, 3]


def test_openvino_gets_the_users_number(monkeypatch):
    openvino = runtime.import_openvino()
    values = openvino.opset13.parameter([-1, 4], openvino.Type.f32)
    graph = openvino.Model([openvino.opset13.relu(values)], [values])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    compiled = runtime.CompiledNetwork(graph, runtime.FLOAT32, may_pad=True)._compiled
    assert compiled.get_property("INFERENCE_NUM_THREADS") == 1
