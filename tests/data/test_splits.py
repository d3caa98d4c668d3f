"""The words that name a split."""

from common.data.split_folders import split_of


def test_names_of_splits():
    names = ["Training", "val2017", "dev", "Evaluation", "test_set", "valley", "my_val_clips"]
    assert list(map(split_of, names)) == ["train", "val", "val", "val", "test", None, None]
    assert split_of("my_val_clips", anywhere=True) == "val"
    assert split_of("medieval_device", anywhere=True) is None
