"""Our reading and writing of the safetensors format, against the library's."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from truetune.errors import InputError
from truetune.storage import tensor_files
from truetune.storage.tensor_files import INDEX, OutputTensor

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_an_entry_names_its_tensors_bytes_and_a_short_file_is_refused(tmp_path):
    save_file({"a": VALUES, "b": VALUES + 1}, file := tmp_path / "x.safetensors")
    entry = tensor_files.checked_entries(file)["b"]
    content = bytearray(entry.size)
    with file.open("rb") as opened:
        tensor_files.read_range(file, opened, entry.start, memoryview(content))
    assert (entry.dtype, entry.shape, content) == ("F32", (2, 3), (VALUES + 1).tobytes())

    file.write_bytes(file.read_bytes()[:-1])
    with file.open("rb") as opened, pytest.raises(tensor_files.Truncated):
        tensor_files.read_range(file, opened, entry.start, memoryview(content))
    with pytest.raises(InputError, match="can't be read as safetensors"):
        tensor_files.checked_entries(file)


def test_the_library_reads_our_header_and_an_index_must_match_its_files(tmp_path):
    a, b = (OutputTensor(name, "F32", VALUES.shape, VALUES.nbytes) for name in "ab")
    (tmp_path / "one").write_bytes(tensor_files.encode_header([a]) + VALUES.tobytes())
    np.testing.assert_array_equal(load_file(tmp_path / "one")["a"], VALUES)
    (tmp_path / INDEX).write_text(tensor_files.encode_index({"one": [a]}))
    assert list(tensor_files.model_entries(tmp_path)) == ["a"]
    (tmp_path / INDEX).write_text(tensor_files.encode_index({"one": [a, b]}))
    with pytest.raises(InputError, match='lacks "b"'):
        tensor_files.model_entries(tmp_path)


def test_a_tensor_above_the_limit_has_a_part_to_itself():
    assert tensor_files.cut_into_parts([9, 2, 3, 1, 7, 1], int, 5) == [[9], [2, 3], [1], [7], [1]]
