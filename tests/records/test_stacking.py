import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline.host import arena, launch


def stacked(values, **more):
    return pipeline.stack([{"x": value} for value in values], "x", **more)


@given(st.lists(st.integers(0, 7), min_size=1, max_size=8), st.sampled_from([1, 600, 1024]))
def test_any_rows_of_one_array_stack_as_numpy_stacks_them(rows, width):
    whole = np.arange(8 * width * 2, dtype="f4").reshape(8, width, 2)
    values = [whole[row] for row in rows]
    np.testing.assert_array_equal(stacked(values), np.stack(values), strict=True)


def test_arrays_that_lie_side_by_side_in_the_arena_are_not_copied():
    descriptor, arrays = launch.create_arena(), [np.full((3, 99, 99), n, "f4") for n in range(5)]
    opened = arena.Opened(descriptor, arena.put(descriptor, 0, arrays))
    view = stacked(opened.value[1:4])
    assert np.shares_memory(view, opened.value[2])
    opened.close()
    arena.put(descriptor, 0, [array + 7 for array in arrays])
    np.testing.assert_array_equal(view, np.stack(arrays[1:4]))  # Even one that is kept too long.


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("kind", ["list", "array", "tensor"])
def test_unequal_first_axes_are_padded(kind, device):
    import torch

    make = {"list": list, "array": np.array, "tensor": torch.tensor}[kind]
    result = stacked([make([1, 2, 3]), make([4])], pad=-1, device=device)
    assert type(result) is (torch.Tensor if device else np.ndarray)
    assert result.tolist() == [[1, 2, 3], [4, -1, -1]] and "int64" in str(result.dtype)


def test_a_pad_or_an_empty_list_changes_no_value():
    assert stacked([[1], []], pad=0).dtype == np.int64
    assert stacked([[1, 2], [3]], pad=0.5).tolist() == [[1, 2], [3, 0.5]]
    assert stacked([1, 2.5]).tolist() == [1, 2.5]


@pytest.mark.parametrize(
    ("values", "pad", "words"),
    [
        ([[1], [1, 2]], None, r"shapes \(1,\) and \(2,\). Pass pad"),
        ([[[1]], [[1, 2]]], 0, "one shape in preprocess"),
        ([], None, "at least one item"),
    ],
)
def test_what_cannot_be_stacked_is_named(values, pad, words):
    with pytest.raises(ValueError, match=words):
        stacked(values, pad=pad)
    with pytest.raises(KeyError, match="Did you mean 'pixels'"):
        pipeline.stack([{"pixels": 1}], "pixel")


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    ("rows", "pad", "expected"),
    [
        ([[1, 2], [0.75]], 0, [[1, 2], [0.75, 0]]),
        ([[1, 2], [3]], 0.5, [[1, 2], [3, 0.5]]),
        ([[1, 2], [3]], np.float32(0.5), [[1, 2], [3, 0.5]]),
        ([[], [16777217]], 0, [[0], [16777217]]),
        ([[True, False], [True]], -1, [[1, 0], [1, -1]]),
    ],
)
def test_tensors_and_the_pad_get_a_type_that_holds_them_all(rows, pad, expected, device):
    import torch

    assert stacked(list(map(torch.tensor, rows)), pad=pad, device=device).tolist() == expected


def test_a_text_is_padded_whole_and_never_mixed_with_numbers():
    assert stacked([["a", "b"], ["c"]], pad="[PAD]").tolist() == [["a", "b"], ["c", "[PAD]"]]
    with pytest.raises(ValueError, match="Cannot pad"):
        stacked([[1, 2], [3]], pad="[PAD]")
