import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import two_ranks
from helpers import logged, weights
from torch.utils._pytree import tree_flatten_with_path

from tdmarl.trainers import resume

pytestmark = pytest.mark.slow

VARIABLES = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
# torchrun's store listens on every interface, so it gets a network that has only loopback.
ON_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, two_ranks.__file__, str(path)]
    processes = [subprocess.Popen([*command, str(rank)], env=VARIABLES) for rank in range(2)]
    try:
        assert [each.wait(900) for each in processes] == [0, 0]
    finally:
        for each in processes:
            each.kill()
    return path


def check_gradients(found):
    for case in two_ranks.GRADIENTS:
        alone = two_ranks.gradients(case[0], compile=False)
        assert alone.norm() > 0.01
        assert torch.equal(found[0][case], found[1][case])
        torch.testing.assert_close(found[0][case], alone, rtol=1e-5, atol=1e-5)


def check_equal_weights(found):
    for name in two_ranks.RUNS:
        first, second = (tree_flatten_with_path(own[name])[0] for own in found)
        for (path, x), (_, y) in zip(first, second, strict=True):
            if isinstance(x, torch.Tensor) and "ages" not in str(path):
                assert torch.equal(x, y), (name, path)


def check_counts(folder):
    lines = logged(folder / "mappo")
    assert [line["env_steps"] for line in lines] == [128, 256, 384, 512]
    assert lines[-1]["car/trained_steps"] == lines[-1]["car/agent_steps"]
    assert 200 <= logged(folder / "compiled")[0]["car/agent_steps"] < 200 + 8 * 7
    assert logged(folder / "episodes")[0]["episodes"] == 9
    assert logged(folder / "qmix")[-1]["car/replay_ratio"] == pytest.approx(2, abs=0.15)
    assert logged(folder / "sparse")[-1]["car/updates"]
    assert logged(folder / "workers")[-1]["agents/updates"] == 4 * 2
    assert "against_random/eval_wins" in logged(folder / "league")[-1]


def check_resuming(folder):
    for name in ("mappo", "qmix"):
        assert torch.equal(weights(folder / f"{name}_cut"), weights(folder / name))
        assert logged(folder / f"{name}_cut") == logged(folder / name)
    for last in (logged(folder / "alone")[-1], resume(folder / "qmix", frames=768)):
        assert last["env_steps"] == 768
        assert last["car/replay_ratio"] == pytest.approx(2, abs=0.15)


def test_two_ranks_train_as_one_process(folder):
    """One test, so that the processes start once."""
    found = [torch.load(folder / f"rank_{rank}.pt") for rank in range(2)]
    check_gradients(found)
    check_equal_weights(found)
    check_counts(folder)
    check_resuming(folder)


def torchrun(out, *options, restarts=0):
    if subprocess.run([*ON_LOOPBACK, "true"], check=False).returncode:
        pytest.skip("no network namespaces")
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", f"--max-restarts={restarts}"]
    own = ["tdmarl/two_step", "--algo", "qmix", "--num_envs", "8", "--checkpoint_seconds", "0"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, "-m", "tdmarl", "train"]
    command += [*own, "--progress", "false", *options, "--out", str(out)]
    return subprocess.Popen(
        [*ON_LOOPBACK, *command], env=VARIABLES, stderr=subprocess.PIPE, text=True
    )


def ranks_once_it_has_gone_on(launcher, out, lines):
    limit = time.monotonic() + 300
    while (
        not (out / "metrics.jsonl").exists()
        or (out / "metrics.jsonl").read_text().count("\n") < lines
    ):
        assert launcher.poll() is None, launcher.stderr.read()
        assert time.monotonic() < limit
        time.sleep(0.02)
    return psutil.Process(launcher.pid).children()


def test_torchrun_carries_on_after_a_rank_is_killed(tmp_path):
    launcher = torchrun(out := tmp_path / "run", "--frames", "6144", restarts=1)
    try:
        random.Random(0).choice(ranks_once_it_has_gone_on(launcher, out, 8)).kill()
        assert launcher.wait(300) == 0, launcher.stderr.read()
    finally:
        launcher.terminate()
    assert [line["env_steps"] for line in logged(out)] == list(range(256, 6145, 256))


@pytest.mark.learning
def test_a_rank_that_hangs_ends_the_run_with_a_whole_checkpoint(tmp_path):
    launcher = torchrun(out := tmp_path / "run", "--rank_timeout", "20")
    try:
        stuck, other = ranks_once_it_has_gone_on(launcher, out, 8)
        stuck.send_signal(signal.SIGSTOP)
        other.wait(100)
        stuck.kill()
        assert "longer than rank_timeout" in launcher.communicate(timeout=100)[1]
    finally:
        launcher.terminate()
    assert resume(out, frames=4096)["env_steps"] == 4096
