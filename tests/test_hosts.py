import os
import socket
import subprocess
import sys

from tests.helpers import ROOT


def test_two_processes_agree_refuse_different_requests_and_do_not_outlive_each_other(checkpoints, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    logs, processes = [tmp_path / f"{index}.log" for index in range(2)], []
    for index, log in enumerate(logs):
        command = [sys.executable, "-m", "tests.two_hosts", str(port), str(index), checkpoints["llama"]]
        with log.open("w") as file:
            processes.append(subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, stdout=file, stderr=file))
    try:
        processes[1].wait(600)
        processes[0].wait(60)
    finally:
        for process in processes:
            process.kill()
    left, dead = (log.read_text() for log in logs)
    sampled = [[line for line in text.splitlines() if line.startswith("sampled")] for text in (left, dead)]
    assert sampled[0] and sampled[0] == sampled[1], left + dead
    assert processes[0].returncode != 0 and "survived" not in left
