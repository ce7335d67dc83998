"""Two nodes, each with its own network and host name, that run the SLURM script of docs/large-runs.md."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs/large-runs.md"
ADDRESSES = {"node-a": "10.213.0.1", "node-b": "10.213.0.2"}  # they exist only within the test's namespaces
SECONDS = 300  # that anything may take

# Holds its node still at a chosen step, so that the test need not race to kill it there.
PAUSING = """
import os, pathlib, sys, time
from range_e3 import cli
from range_e3.training.trainer import Trainer

step = Trainer.step

def pausing(self, batches):
    if self.steps == int(os.environ["PAUSE_AT"]):
        pathlib.Path(f"paused-at-{self.steps}").touch()
        time.sleep(1000)
    return step(self, batches)

Trainer.step = pausing
cli.main(sys.argv[1:])
"""


def job_script():
    """The documented one, with one rank on each node's CPU, and with stand-ins for SLURM's commands."""
    script = re.search(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", DOCS.read_text(encoding="utf-8"), re.DOTALL)[1]
    for documented, here in {
        "srun torchrun": f"exec {sys.executable} -m torch.distributed.run",
        "--nproc-per-node 4": "--nproc-per-node 1",
        "-m range_e3": "pausing.py",
        "--train.device cuda --train.workers 4": "",
    }.items():
        assert documented in script
        script = script.replace(documented, here)
    return f"scontrol() {{ printf '%s\\n' {' '.join(ADDRESSES)}; }}\n{script}"


class Cluster:
    """Its jobs run in `folder`. The namespaces have no names, and vanish with the processes that `stack` ends."""

    def __init__(self, folder, environment, stack):
        missing = [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]
        if missing:
            pytest.skip(f"namespaces need {', '.join(missing)}")
        self.folder, self.environment, self.stack, self.holders = folder, environment, stack, {}
        (folder / "pausing.py").write_text(PAUSING)
        hosts = ADDRESSES | {"localhost": "127.0.0.1"}
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
        (folder / "nsswitch.conf").write_text("hosts: files\npasswd: files\n")
        self.boot("node-a", ["unshare", "--user", "--map-root-user"])
        self.boot("node-b", [*self.inside("node-a"), "unshare"])
        self.run("node-a", f"ip link add wire type veth peer name wire netns {self.holders['node-b'].pid}")
        for name, address in ADDRESSES.items():
            self.run(name, f"ip address add {address}/24 dev wire && ip link set wire up && ip link set lo up")

    def boot(self, name, unshare):
        files = "mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf"
        command = [*unshare, "--net", "--uts", "--mount", "sh", "-c", f"hostname {name} && {files} && echo up && cat"]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        holder = subprocess.Popen(command, cwd=self.folder, text=True, stderr=subprocess.STDOUT, **pipes)
        self.holders[name] = self.stack.enter_context(holder)  # `cat` ends when its input closes
        answer = holder.stdout.readline().strip()
        if answer != "up":
            pytest.skip(f"namespaces cannot be made here: {answer}")

    def inside(self, name):
        spaces = ["--user", "--net", "--uts", "--mount", "--preserve-credentials"]
        return ["nsenter", f"--target={self.holders[name].pid}", *spaces, "--wd"]

    def run(self, name, line):
        result = subprocess.run([*self.inside(name), "sh", "-c", line], capture_output=True, text=True)
        if result.returncode:
            pytest.skip(f"namespaces cannot be connected here: {result.stderr.strip()}")

    def start(self, name, pause_at=-1):
        """The job's part on this node. Killing the result sends SIGKILL to all of its processes at once."""
        command = [*self.inside(name), "unshare", "--pid", "--kill-child", "bash", "-c", job_script()]
        environment = self.environment | {"SLURM_NNODES": "2", "SLURM_JOB_ID": "7", "PAUSE_AT": str(pause_at)}
        with (self.folder / f"{name}.log").open("a") as log:
            job = self.stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        self.stack.callback(job.kill)
        return job

    def logs(self):
        return "\n".join((self.folder / f"{name}.log").read_text() for name in ADDRESSES)

    def wait_for_pause(self, step, jobs):
        deadline = time.monotonic() + SECONDS
        while not (self.folder / f"paused-at-{step}").exists():
            assert time.monotonic() < deadline and all(job.poll() is None for job in jobs), self.logs()
            time.sleep(0.05)
