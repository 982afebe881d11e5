"""A real Slurm on loopback, and the faults that it can be given. `tests/cluster.sh` lists its partitions."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

from harness import job_processes, process_tree
from harness.ports import free_ports
from harness.servers import short_folder
from harness.waiting import until

SCRIPT = Path(__file__).parent.parent / "cluster.sh"


def unlimited(text):
    """A job with no time limit shows a year if it was the backfill scheduler that started it."""
    return text.replace("365-00:00:00", "UNLIMITED")


class Slurm:
    def __init__(self, folder, nodes, accounting, account):
        self.folder, self.accounting, self.account = folder, accounting, account
        self.nodes = [f"n{number + 1}" for number in range(nodes)]
        self._conf = folder / "slurm.conf"
        self.env = {"SLURM_CONF": str(self._conf)}
        self._limits = set()

    def attempt(self, *command, **settings):
        """Runs a command as the cluster's user, whatever comes of it."""
        own, options = (self.account.env, self.account.options) if self.account else ({}, {})
        env = {**os.environ, **own, **self.env, **settings}
        return subprocess.run(list(map(str, command)), env=env, text=True, capture_output=True, **options)

    def run(self, *command, **settings):
        result = self.attempt(*command, **settings)
        assert result.returncode == 0, f"{command}: {result.stderr}"
        return result.stdout

    def submit(self, line, *options):
        """Somebody else's job, by its id."""
        return self.run(
            "sbatch", "--parsable", "-o", "/dev/null", "-D", "/", *options, "--wrap", line
        ).strip()

    def field(self, slurm_id, name):
        """One of squeue's `--Format` fields, with times in Unix seconds."""
        query = ["squeue", "-h", "-t", "all", "-j", slurm_id, "-O", f"{name}:"]
        return unlimited(self.run(*query, SLURM_TIME_FORMAT="%s").strip())

    def live_jobs(self):
        """The state of each job that is queued or holds an allocation, by id."""
        return dict(line.split() for line in self.run("squeue", "-h", "-o", "%i %T").splitlines())

    def count_jobs_of(self, owner_id):
        comments = self.run("squeue", "-h", "-t", "all", "-o", "%k").splitlines()
        return sum(comment.partition(":")[0] == owner_id for comment in comments)

    def node_states(self):
        return dict(line.split() for line in self.run("sinfo", "-hN", "-o", "%N %T").splitlines())

    def processes(self, slurm_id=None):
        return job_processes.find(self._conf, slurm_id)

    def supervisors(self, slurm_id):
        return job_processes.supervisors(self.processes(slurm_id))

    def ranks(self, slurm_id):
        return job_processes.ranks(self.processes(slurm_id))

    def assert_nothing_left(self, timeout=60):
        until(lambda: self.live_jobs() or self.processes(), lambda left: not left, timeout)

    def preempt(self, slurm_id, line="true"):
        """Runs a more urgent job on all of this one's nodes. With accounting, only QOS `low` gives way."""
        urgent = "--qos=high" if self.accounting else "--partition=urgent"
        return self.submit(line, urgent, "--exclusive", "-w", self.field(slurm_id, "NodeList"))

    def limit(self, kind, name, **limits):
        """With accounting, until `reset`: `limit("qos", "low", MaxWall=1)`. `kind` can be `account`."""
        for key, value in limits.items():
            self.run("sacctmgr", "-i", "modify", kind, name, "set", f"{key}={value}")
            self._limits.add((kind, name, key))

    def _daemon(self, name):
        return int((self.folder / "pid" / name).read_text())

    def down(self, daemon, how="TERM"):
        """`ctld`, `dbd` or a node's name."""
        self.run(self.folder / "cluster.sh", "down", self.folder, daemon, how)

    def up(self, daemon):
        self.run(self.folder / "cluster.sh", "up", self.folder, daemon)
        until(lambda: self._serves(daemon))

    def _serves(self, daemon):
        if command := {"ctld": "squeue", "dbd": "sacct"}.get(daemon):
            return self.attempt(command).returncode == 0
        state = self.node_states()[daemon]
        return not state.startswith(("down", "unknown")) and not state.endswith("*")

    def fail_node(self, node):
        """Its slurmd dies and its tasks run on. Slurm is told at once what it would find out in 40 s."""
        self.down(node, "KILL")
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=Not responding")

    @contextmanager
    def frozen(self, message_timeout=2):
        """The controller stands still. Commands read slurm.conf anew, so only they give up that soon."""
        usual = self._conf.read_text()
        self._configure(f"{usual}MessageTimeout={message_timeout}\n")
        os.kill(self._daemon("ctld"), signal.SIGSTOP)
        try:
            yield
        finally:
            self._configure(usual)
            os.kill(self._daemon("ctld"), signal.SIGCONT)

    def _configure(self, text):
        draft = self._conf.with_suffix(".new")
        draft.write_text(text)
        draft.replace(self._conf)

    def let_cloud_boot(self):
        (self.folder / "may-boot").touch()

    def reset(self):
        """No jobs, no limits, and every daemon, node and partition up."""
        for daemon in ["dbd"] * self.accounting + ["ctld", "c1", *self.nodes]:
            if not (self.folder / "pid" / daemon).exists():
                self.up(daemon)
        while self._limits:
            kind, name, key = self._limits.pop()
            unset = 0 if key == "GraceTime" else -1
            self.attempt("sacctmgr", "-i", "modify", kind, name, "set", f"{key}={unset}")
        for partition, state in map(str.split, self.run("sinfo", "-h", "-o", "%R %a").splitlines()):
            if state != "up":
                self.run("scontrol", "update", f"PartitionName={partition}", "State=UP")
        until(self._clear_jobs, lambda left: not left)
        for node, state in self.node_states().items():
            if state.startswith(("drain", "down")):
                self.run("scontrol", "update", f"NodeName={node}", "State=RESUME")
        until(self.node_states, lambda states: all(states[node] == "idle" for node in ["c1", *self.nodes]))

    def _clear_jobs(self):
        if jobs := self.live_jobs():
            self.run("scancel", *jobs)
        process_tree.kill(*(left := self.processes()))
        return jobs or left


@contextmanager
def slurm(nodes=3, gpus=8, *, accounting=False, cloud_nodes=0, grace_seconds=60, conf=(), account=None):
    """A line in `conf` replaces the default with its key. `account` runs the cluster and all its jobs."""
    settings = {
        "NODES": nodes,
        "GPUS": gpus,
        "ACCT": int(accounting),
        "CLOUD": cloud_nodes,
        "GRACE": grace_seconds,
        "EXTRA": "\n".join(conf),
        "PORT": free_ports(nodes + cloud_nodes + 3),
    }
    with short_folder() as folder:
        if account:
            account.give(folder)
        cluster, script = Slurm(folder, nodes, accounting, account), shutil.copy(SCRIPT, folder)
        cluster.run(script, "start", folder, **{name: str(value) for name, value in settings.items()})
        try:
            yield cluster
        finally:
            cluster.run(script, "stop", folder)
