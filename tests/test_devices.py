"""Two ranks on gloo."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from itertools import takewhile

import numpy as np
import pytest
import torch

import skimlm
from skimlm.runs.folder import find_checkpoint
from skimlm.system.hardware import peak_flops
from tests import ranks
from tests.helpers import (
    QUICK,
    ROOT,
    assert_same_weights,
    each_attention,
    metrics,
    refusal,
    saved_steps,
    succeeds,
    train,
)
from tests.test_resume import assert_same_run, start, wait_for_step

# Unequal weights in the batch, accumulation, and an odd number of validation batches.
UNEVEN = [*QUICK, "data.needles.fraction=0.25", "trainer.micro_batch_tokens=192", "data.validation_chars=1600"]
LOSSES = "train/loss", "grad_norm"


def finish(process):
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    return output


def assert_like_one_rank(folder, alone):
    assert np.allclose(metrics(folder, *LOSSES), metrics(alone, *LOSSES), rtol=1e-4)
    assert metrics(folder)[-1]["val/loss"] == pytest.approx(metrics(alone)[-1]["val/loss"], rel=1e-5)
    assert_same_weights(folder, alone, 1e-4)


@pytest.fixture(scope="module")
def on_two_ranks():
    """The other tests have Lightning start the second rank."""
    place = dict(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GROUP_RANK="0", TORCHELASTIC_RUN_ID="tests")
    place |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), OMP_NUM_THREADS="1")
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=ROOT)
    command = [sys.executable, "-m", "tests.ranks"]
    pair = [subprocess.Popen(command, env=os.environ | place | dict(RANK=n, LOCAL_RANK=n), **pipes) for n in "01"]

    def train_there(*arguments):
        for process in pair:
            print(json.dumps(arguments), file=process.stdin, flush=True)
        output = "".join(line for process in pair for line in takewhile(lambda x: ranks.DONE not in x, process.stdout))
        assert "Traceback" not in output, output
        return output

    yield train_there
    for process in pair:
        process.kill(), process.communicate()


@pytest.mark.slow
@each_attention
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_equal_one(on_two_ranks, attention, strategy, tmp_path):
    settings = *UNEVEN, f"attention={attention}", "needle.every_n_steps=6", "needle.samples=1", "needle.depths=[0]"
    train(tmp_path / "one", *settings)
    output = on_two_ranks(*settings, f"trainer={strategy}", "trainer.devices=2", f"run_dir={tmp_path / 'two'}")
    assert output.count("query-key pairs") == output.count("A sample") == 1, output
    assert_like_one_rank(tmp_path / "two", tmp_path / "one")
    one, two = (find_checkpoint(tmp_path / name) for name in ("one", "two"))
    torch.testing.assert_close(two.optimizer_state, one.optimizer_state, atol=1e-5, rtol=1e-3)
    assert two.state_dict["head.weight"].data_ptr() == two.state_dict["embedding.weight"].data_ptr()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_stop_together_and_resume_exactly_or_on_one(on_two_ranks, tmp_path, strategy, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    settings = (
        *UNEVEN,
        "attention=sbla",
        "optimizer=muon",
        "trainer.max_steps=18",
        f"trainer={strategy}",
        "trainer.devices=2",
    )
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    on_two_ranks(*settings, f"run_dir={whole}")
    first = *settings, "data.workers=1", f"run_dir={broken}"
    for arguments, send, number in ((first, os.killpg, signal.SIGTERM), ([f"resume={broken}"], os.kill, signal.SIGINT)):
        process = start(*arguments)
        wait_for_step(process, broken, len(metrics(broken)) + 2)
        send(process.pid, number)
        output = process.communicate(timeout=120)[0]
        assert process.returncode == 128 + number and "Traceback" not in output, output
        assert saved_steps(broken)[-1] == len(metrics(broken))
    alone = shutil.copytree(broken, tmp_path / "alone")
    on_two_ranks(f"resume={broken}")
    assert_same_run(broken, whole)
    succeeds("train", f"resume={alone}", "trainer=single")
    # Muon rounds its updates to bfloat16, which magnifies another order of summing.
    assert np.allclose(metrics(alone, "train/loss"), metrics(whole, "train/loss"), rtol=1e-3)
    model, _ = skimlm.load(broken)
    assert model.head.weight is model.embedding.weight


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_two_nodes_continue_one_ranks_run(tmp_path, launcher):
    train(tmp_path / "one", *UNEVEN)
    command = [
        ROOT / "train.py",
        f"resume={tmp_path / 'one/checkpoints/step_000002.ckpt'}",
        "trainer=fsdp",
        "trainer.nodes=2",
        f"run_dir={tmp_path / 'two'}",
    ]
    port, nodes = free_port(), []
    for rank in "01":
        prefix = [
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            f"--node-rank={rank}",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        slurm = dict(
            SLURM_JOB_ID="7", SLURM_NTASKS="2", SLURM_STEP_NUM_TASKS="2", SLURM_NTASKS_PER_NODE="1", SLURM_LOCALID="0"
        )
        slurm |= dict(SLURM_PROCID=rank, SLURM_NODEID=rank, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        prefix, environment = (prefix, os.environ) if launcher == "torchrun" else ([], os.environ | slurm)
        nodes.append(
            subprocess.Popen(
                [sys.executable, *prefix, *command],
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
    assert ["A sample" in finish(node) for node in nodes] == [True, False]
    assert_like_one_rank(tmp_path / "two", tmp_path / "one")
    assert "needs torchrun or srun" in refusal("train", "trainer.nodes=2")


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_dies_ends_the_job(tmp_path, rank):
    process = start(*UNEVEN, "attention=dense", "trainer.devices=2", "trainer.max_steps=100000", f"run_dir={tmp_path}")
    wait_for_step(process, tmp_path, 2)
    (child,) = subprocess.check_output(["pgrep", "-P", str(process.pid), "-f", "train.py"]).split()
    os.kill([process.pid, int(child)][rank], signal.SIGKILL)
    process.communicate(timeout=60)  # returns once both have closed the pipe
    assert process.returncode != 0


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H200", 989),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_card_is_never_given_another_cards_peak(name, tflops):
    assert peak_flops(name, torch.bfloat16) == (tflops and tflops * 1e12)
    assert peak_flops(name, torch.float32) is None
