import pytest

import train_xkd as xkd
from common.methods.xkd.predict import write_backbones
from tests.methods.xkd.helpers import parse


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """Backbones whose size and spectrograms are not those of any preset."""
    folder = tmp_path_factory.mktemp("export")
    flags = ["--encoder", "16,2,2", "--n_mels", 16, "--spec_patch_spatial", 16, 8]
    write_backbones(xkd.XKD(parse(*flags)), folder, seen={})
    return folder
