import os
import socket
import subprocess
import sys

from tests.support.helpers import ROOT


def run_on_two_hosts(module, tmp_path, *arguments):
    """Their exit statuses and their logs. The module also gets a port and its process's index, first."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    logs, processes = [tmp_path / f"{index}.log" for index in range(2)], []
    for index, log in enumerate(logs):
        command = [sys.executable, "-m", module, str(port), str(index), *arguments]
        with log.open("w") as file:
            processes.append(subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, stdout=file, stderr=file))
    try:
        processes[1].wait(600)
        processes[0].wait(60)
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], [log.read_text() for log in logs]


def test_two_processes_agree_refuse_different_requests_and_do_not_outlive_each_other(checkpoints, tmp_path):
    statuses, (left, dead) = run_on_two_hosts("tests.support.two_hosts", tmp_path, checkpoints["llama"])
    sampled = [[line for line in text.splitlines() if line.startswith("sampled")] for text in (left, dead)]
    assert sampled[0] and sampled[0] == sampled[1], left + dead
    assert statuses[0] != 0 and "survived" not in left
