import gc
import os
from collections import Counter
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # the thread count changes the last bits of a result
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # so that --precision auto is fp32 on every CPU
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# These files go first, and then those with the most slow tests, so that no core ends alone.
LONGEST = "test_runs test_launch test_size test_machine test_gpu_path test_upgrade".split()


def pytest_configure(config):
    config.option.loadscopereorder = False  # or pytest-xdist orders the files by their test count


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


@pytest.hookimpl(trylast=True)  # after pytest has grouped the tests by their fixtures
def pytest_collection_modifyitems(config, items):
    gc.freeze()  # spares each collection of garbage all that has been imported
    if torch.cuda.device_count():
        torch.cuda.is_available()  # the driver reads CUDA_VISIBLE_DEVICES once: let that be now
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (item.path.stem not in LONGEST, -slow[item.path], item.path))
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))
        if item.get_closest_marker("gpu") and not torch.cuda.device_count():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only a test marked gpu finds one. So do its fixtures, and the processes that it starts."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("gpu") and torch.cuda.device_count():
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr(torch.cuda, "device_count", lambda: 0)
            patch.setattr(torch.cuda, "is_available", lambda: False)
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Tests share no cache with the user's runs, and are no part of the job they run in."""
    with pytest.MonkeyPatch.context() as patch:
        cache = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{cache}/huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        for name in list(os.environ):
            if name.startswith("SLURM_") or name in ("NNODES", "RANK", "WORLD_SIZE"):
                patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("REAL_DATA"):
        pytest.skip("needs real data: set $REAL_DATA")
    return Path(os.environ["REAL_DATA"])
