import pytest

from tests.support.chaos import run_in_chaos


@pytest.mark.parametrize("seed", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_results_agree_with_the_serial_model_under_random_faults(project, own_server, seed):
    faults = {"kill": 14, "freeze": 3, "server": 1, "supervisor": 1}
    assert run_in_chaos(project, own_server, seed, 60_000, faults, crashes=3) == faults
