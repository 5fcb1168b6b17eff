"""What is saved comes back, and files from elsewhere open."""

import os
from pathlib import Path

import numpy
import pytest
import safetensors.numpy

import opreg
from opreg import _storage as storage
from opreg.backend import DTYPES
from opreg.errors import ArgumentError
from opreg.extend import from_host

DATA = Path(__file__).parent / "data"


def assert_holds(array, expected):
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    assert array.asnumpy().tobytes() == expected.tobytes()
    assert array.context == opreg.cpu()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_bit_of_every_dtype_and_shape_survives(tmp_path, dtype):
    rng = numpy.random.default_rng(0)
    expected = []
    for shape in [(), (0,), (2, 0, 3), (1,), (3, 4)]:
        count = int(numpy.prod(shape)) * dtype.itemsize
        raw = rng.integers(2 if dtype == "bool" else 256, size=count, dtype="uint8")
        expected.append(numpy.frombuffer(raw.tobytes(), dtype).reshape(shape))
    storage.save(tmp_path / "f", [from_host(x, ctx=opreg.cpu(1)) for x in expected])
    with opreg.cpu(2):
        loaded = storage.load(tmp_path / "f")
    for array, wanted in zip(loaded, expected, strict=True):
        assert_holds(array, wanted)


def test_views_are_saved_by_value_and_loaded_arrays_can_be_written(tmp_path):
    source = numpy.arange(12.0).reshape(3, 4)
    x = from_host(source)
    storage.save(tmp_path / "f", [x.T, x[::-1, 1::2], x])
    loaded = storage.load(tmp_path / "f")
    loaded[2][0] = -1
    assert_holds(loaded[0], source.T.copy())
    assert_holds(loaded[1], source[::-1, 1::2].copy())
    assert loaded[2].asnumpy()[:2, 0].tolist() == [-1, 4]
    assert_holds(storage.load(tmp_path / "f")[2], source)


def test_names_keep_their_order_and_their_text(tmp_path):
    names = ["z", "", "10", "2", "__metadata__", "array4", 'a"b\n\\', "é😀", "\ud800", "\0"]
    storage.save(tmp_path / "f", {name: from_host(i) for i, name in enumerate(names)})
    loaded = storage.load(tmp_path / "f")
    assert [(name, x.item()) for name, x in loaded.items()] == list(
        zip(names, range(10), strict=True)
    )


def test_the_container_survives(tmp_path):
    path, one = tmp_path / "mon modèle 1.params", from_host(1)
    for data, expected in [
        ({}, {}),
        ([], []),
        (one, [1]),
        ((one, one), [1, 1]),
        ({"0": one}, {"0": 1}),
    ]:
        storage.save(path, data)
        assert storage.load(str(path)) == expected


def test_equal_data_gives_equal_bytes_that_the_library_reads(tmp_path):
    data = {"w": from_host([1.5, 2.5]), "b": from_host([[3]])}
    storage.save(tmp_path / "a", data)
    storage.save(tmp_path / "b", data)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    plain = safetensors.numpy.load_file(tmp_path / "a")
    assert {name: x.tolist() for name, x in plain.items()} == {"w": [1.5, 2.5], "b": [[3]]}


def test_plain_safetensors_open_whatever_their_extension(tmp_path):
    expected = {"w": numpy.ones((2, 3), "bfloat16"), "n": numpy.array(7)}
    safetensors.numpy.save_file(expected, tmp_path / "f.params", {"format": "pt"})
    loaded = storage.load(tmp_path / "f.params")
    assert loaded.keys() == expected.keys()
    for name in expected:
        assert_holds(loaded[name], expected[name])


def test_a_header_as_long_as_mxnets_magic_number_is_still_safetensors(tmp_path):
    header = b'{"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(0x112)
    (tmp_path / "f").write_bytes((0x112).to_bytes(8, "little") + header + b"\x09")
    assert storage.load(tmp_path / "f")["x"].tolist() == [9]


def test_the_stored_file_of_format_1_opens():
    loaded = storage.load(DATA / "arrays-1.safetensors")
    assert list(loaded) == [*(dtype.name for dtype in DTYPES), "__metadata__"]
    for dtype in DTYPES:
        assert_holds(loaded[dtype.name], numpy.arange(6).reshape(2, 3).astype(dtype))
    assert_holds(loaded["__metadata__"], numpy.array(1 + 2j))


def test_mxnets_files_open():
    loaded = storage.load(DATA / "dtypes.params")
    assert len(loaded) == 8
    for name, array in loaded.items():
        assert_holds(array, numpy.arange(6).reshape(2, 3).astype(name))
    assert [x.tolist() for x in storage.load(DATA / "list.params")] == [[1, 2], [[3]]]
    shapes = storage.load(DATA / "numpy-shapes.params")
    assert (shapes["scalar"].tolist(), shapes["empty"].shape) == (3.0, (0, 2))
    assert storage.load(DATA / "mlp.params")["0.weight"].shape == (4, 3)


def test_permissions_follow_the_umask_or_the_old_file_and_links_are_kept(tmp_path):
    path, link = tmp_path / "f", tmp_path / "latest"
    (tmp_path / "other").touch()
    storage.save(path, [])
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    storage.save(link, from_host(1))
    assert (link.is_symlink(), path.stat().st_mode & 0o777, len(storage.load(path))) == (
        True,
        0o640,
        1,
    )


@pytest.mark.parametrize("data", [numpy.ones(2), [1.0], {"w": None}, {1: None}, "text"], ids=repr)
def test_other_data_is_refused_before_anything_is_written(tmp_path, data):
    with pytest.raises(ArgumentError, match="save: "):
        storage.save(tmp_path / "f", data)
    assert os.listdir(tmp_path) == []


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        storage.save(tmp_path / "absent" / "f", [])
    with pytest.raises(FileNotFoundError, match="absent"):
        storage.load(tmp_path / "absent")
    for action in (storage.load, lambda path: storage.save(path, [])):
        with pytest.raises(IsADirectoryError, match=tmp_path.name):
            action(tmp_path)
        with pytest.raises(ArgumentError, match="file's path"):
            action({})
