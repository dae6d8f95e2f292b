import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from fvbench import FunctionVector, FvbenchError

A = FunctionVector([1, 2, 3], 4, {"task": "a"})
B = FunctionVector([10, 20, 30], 4, {"task": "größe"})
HEADER = {"format": "fvbench-vector-1", "model_layers": "4", "provenance": "{}"}


@pytest.mark.parametrize(
    ("vector", "values"),
    [
        (A + B, [11, 22, 33]),
        (sum([A, B, A]), [12, 24, 36]),
        (B - A, [9, 18, 27]),
        (-A, [-1, -2, -3]),
        (A * 2, [2, 4, 6]),
        (np.float64(0.5) * B, [5, 10, 15]),
        (B / 4, [2.5, 5, 7.5]),
    ],
)
def test_arithmetic(vector, values):
    assert vector.values.tolist() == values
    assert vector.values.dtype == np.float32


def test_a_saved_vector_keeps_its_values_and_how_it_was_made(tmp_path):
    (A + 2 * B).save(tmp_path / "new" / "fv.safetensors")
    loaded = FunctionVector.load(str(tmp_path / "new" / "fv.safetensors"))
    assert (loaded.values.tolist(), loaded.model_layers) == ([21, 42, 63], 4)
    assert loaded.provenance == {"sum": [A.provenance, {"scale": 2, "of": B.provenance}]}


def test_a_column_of_a_matrix_is_saved_as_that_column(tmp_path):
    column = np.arange(6, dtype=np.float32).reshape(3, 2)[:, 0]
    FunctionVector(column, 4, {}).save(tmp_path / "fv")
    assert FunctionVector.load(tmp_path / "fv").values.tolist() == [0, 2, 4]


@pytest.mark.parametrize(("values", "layers"), [([1], 4), ([1, 2, 3], 5)])
def test_vectors_of_other_shapes_do_not_add(values, layers):
    with pytest.raises(FvbenchError, match="does not fit"):
        A + FunctionVector(values, layers, {})


def test_numbers_are_not_vectors():
    with pytest.raises(TypeError):
        A + 1
    with pytest.raises(TypeError):
        1 + A
    with pytest.raises(FvbenchError, match="finite"):
        A * float("nan")


def saved(values, **header):
    return safetensors.numpy.save({"vector": np.float32(values)}, HEADER | header)


@pytest.mark.parametrize(
    "content",
    [
        None,
        b"",
        saved([1, 2])[:-3],
        saved([1, 2], format="pt"),
        saved([1, 2], model_layers="many"),
        saved([1, 2], provenance="{"),
        saved([[1, 2]]),
        saved([1, np.inf]),
        safetensors.numpy.save({"other": np.zeros(2)}, HEADER),
        safetensors.torch.save({"vector": torch.zeros(2, dtype=torch.bfloat16)}, HEADER),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(FvbenchError, match=r"cannot read the vector .*bad\.safetensors"):
        FunctionVector.load(tmp_path / "bad.safetensors")
