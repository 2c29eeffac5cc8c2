import pytest

from pipeline.policy.reusing import ReuseGate


@pytest.mark.parametrize(
    ("seconds", "repeats", "chunks"), [(1e-6, 0.0, 2), (1e-6, 0.5, 100), (1e-3, 0.0, 100)]
)
def test_reuse_pauses_only_for_a_quick_model_whose_inputs_do_not_repeat(seconds, repeats, chunks):
    gate, looked_for = ReuseGate(), 0
    for chunk in range(100):
        gate.timed(seconds * 4096 * chunk, 4096 * chunk)
        looked_for += 4096 * gate.lets_in(looked_for, round(repeats * looked_for), chunk / 10)
    assert looked_for == 4096 * chunks
