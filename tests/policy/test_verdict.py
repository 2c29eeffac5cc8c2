import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.summary import Summary
from pipeline.policy.verdict import Shares, bottleneck, greediest, too_little_work, verdict
from pipeline.protocol.messages import Line

STAGES = "input", "preprocess", "lookup", "infer", "write"


def stages(slow, cores_used, workers=2):
    return [
        Shares(name, workers, 0.95, 0.05, 0, cores_used)
        if name == slow
        else Shares(name, 1, 0.29, 0.71, 0, 0.01)
        for name in STAGES
    ]


@given(
    st.lists(st.tuples(st.floats(0, 1), st.floats(0, 96)), min_size=5, max_size=5),
    st.integers(1, 96),
    st.floats(0, 200),
    st.booleans(),
    st.booleans(),
)
def test_the_verdict_names_a_stage_that_no_other_is_clearly_busier_than(
    loads, cores, idle, on_gpu, custom_write
):
    shares = [
        Shares(name, 2, busy, 1 - busy, 0, used)
        for name, (busy, used) in zip(STAGES, loads, strict=True)
    ]
    slow, sentence = bottleneck(shares), verdict(shares, cores, idle, on_gpu, custom_write)
    assert slow.busy >= 0.95 * max(each.busy for each in shares)
    if greedy := greediest(shares, cores, idle):
        assert greedy.cores == max(used for _, used in loads)
        assert sentence.startswith(f"{greedy.name} is the bottleneck: all the cores were full")
    elif slow.busy < 0.25:
        assert sentence.startswith(f"No stage was under load: the busiest, {slow.name}")
    else:
        assert sentence.startswith(f"{slow.name} is the bottleneck") and "would help" in sentence
    assert on_gpu or "faster GPU" not in sentence


def test_a_pool_that_fills_the_cores_asks_for_more_cores():
    assert verdict(stages("preprocess", 1.95), 2, 0.0, True, False) == (
        "preprocess is the bottleneck: all the cores were full (2.0 of 2 busy), and it used the "
        "most, 1.9, and the GPU waited 71% of the time. More cores, or less work in preprocess, "
        "would help; a faster GPU would not."
    )


def test_writers_that_only_wait_for_a_core_are_not_told_to_get_a_faster_disk():
    shares = [Shares("preprocess", 2, 0.6, 0.1, 0.3, 1.1), Shares("write", 4, 0.95, 0.05, 0, 0.2)]
    sentence = verdict(shares, 2, 0.05, False, False)
    assert sentence.startswith("preprocess is the bottleneck: all the cores were full")
    assert "MongoDB 0.6" in sentence and "disk" not in sentence


@pytest.mark.parametrize(
    ("slow", "used", "workers", "idle", "words"),
    [
        ("preprocess", 0.5, 8, 0.1, "7.4 with other programs, such as MongoDB"),
        ("preprocess", 0.5, 8, 7.2, "mostly waiting and not computing"),
        ("preprocess", 0.001, 8, 0.1, "mostly waiting and not computing"),
        ("preprocess", 1.9, 2, 6.0, "More workers.preprocess would help"),
        ("lookup", 0.1, 4, 7.0, "If its time goes to queries, an index"),
        ("lookup", 0.1, 4, 0.0, "So might more cores"),
        ("infer", 1.0, 1, 6.0, "more cores would not"),
        ("write", 0.1, 4, 7.0, "A faster disk"),
    ],
)
def test_the_remedy_fits_the_cause(slow, used, workers, idle, words):
    assert words in verdict(stages(slow, used, workers), 8, idle, True, False)


@pytest.mark.parametrize(
    ("code", "is_query"),
    [
        ('return join(db.products, items, on="product_id", into="product")', True),
        ("found = list(products.aggregate(steps))", True),
        ("time.sleep(0.15 * len(items))", False),
        ("total = sum(n * n for n in range(10**6))", False),
        ('reply = requests.get(",".join(ids))', False),
    ],
)
def test_advice_on_lookup_follows_its_hot_line(code, is_query):
    line = Line("/a/job.py", 23, "lookup", code)
    sentence = verdict(stages("lookup", 0.1), 8, 0.0, False, False, hot_line=line)
    assert ("An index" in sentence) == ("more cores" in sentence) == is_query
    assert ("Speeding up job.py:23" in sentence) != is_query


@pytest.mark.parametrize(("cores_used", "words"), [(0.01, "services behind infer"), (1.9, "A GPU")])
def test_a_gpu_is_advised_only_for_a_model_that_computes(cores_used, words):
    assert words in verdict(stages("infer", cores_used), 8, 6.0, False, False)


@pytest.mark.parametrize(
    ("summary", "slow", "seconds", "words"),
    [
        (Summary(20), "preprocess", 30, "Nothing was stored"),
        (Summary(900, failed=100), "preprocess", 30, "Nothing was stored"),
        (Summary(4, unchanged=4), "input", 0.9, "Nothing was stored"),
        (Summary(), "input", 30, "Nothing was stored"),
        (Summary(5, stored=5), "write", 0.2, "too little work"),
        (Summary(10**6, unchanged=10**6), "input", 30, None),
        (Summary(500, dropped=500), "preprocess", 30, None),
        (Summary(500, stored=500), "infer", 2, None),
    ],
)
def test_a_run_that_did_little_gets_no_verdict(summary, slow, seconds, words):
    said = too_little_work(summary, stages(slow, 0.1), seconds)
    assert words in said if words else said is None
