"""Two real processes on gloo, compared with a single process."""

import json
import socket
import subprocess
import sys

import distributed_script
import torch

import feint


def test_two_processes_match_one_process(tiny_net, test_digits, tmp_path):
    feint.save_model(tiny_net, tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as server:
        rendezvous = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    command = [*torchrun, distributed_script.__file__, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["figures"]["robust_accuracy"]["count"] == 3  # one process printed
    assert not list(tmp_path.rglob("earlier"))  # one process wrote

    expected = distributed_script.run_jobs(tmp_path, tmp_path / "single")
    main, worker = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for name in expected:
        assert torch.equal(main[name], worker[name]), name
    for name in ("one image", "no image", "many shards", "universal", "idle process", "trained"):
        torch.testing.assert_close(main[name], expected[name], atol=1e-4, rtol=0, msg=name)
    for name in ("resumed", "timed"):
        torch.testing.assert_close(main[name], main["uninterrupted"], atol=0, rtol=0, msg=name)
    assert (main["audit"] != expected["audit"]).sum() <= 1  # the shards have other seeds
    assert 0 < expected["audit"].sum() < 9
    misclassified = [tiny_net(run["attack"]).argmax(1) != test_digits.labels[:7] for run in (expected, main)]
    assert torch.equal(*misclassified)
    assert misclassified[0].any()
    assert (tiny_net((test_digits.images + main["early stopping"]).clamp(0, 1)).argmax(1) == 3).sum() > 1500
    assert torch.equal(feint.load(tmp_path / "distributed" / "attack").images, main["attack"])
    assert "feint.alone()" in main["error"]
    assert "feint.alone()" in worker["error"]
    assert torch.equal(torch.cat([main["alone"], worker["alone"]]), test_digits.labels[:2])
