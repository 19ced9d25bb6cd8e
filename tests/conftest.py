import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import Phase, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        from tests.interpreter import quicken

        quicken()
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_UPDATE_DOWNLOAD_COUNTS="0")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None, phases=[Phase.generate]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SKIMLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
