"""`submit` against a real one-node Slurm of its own, on loopback."""

import os
import pty
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import esmdriver
from emulators import slab_data, training
from esmdriver.commands import submit as jobs
from esmdriver.parallel import launch
from helpers import assert_same, cli, command, free_port, save, wait_for
from runtime.test_campaign import hindcasts, require_right
from runtime.test_restart import bucket, restarts

CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=localhost Default=YES PriorityTier=1
PartitionName=harsh Nodes=localhost PriorityTier=1 PreemptMode=CANCEL
PartitionName=high Nodes=localhost PriorityTier=2
"""


def say(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def slurm(monkeypatch):
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs root, Slurm and munge")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.chmod(home, 0o755)
        Path(home, "key").write_bytes(os.urandom(64))
        Path(home, "key").chmod(0o400)
        Path(home, "slurm.conf").write_text(CONFIGURATION.format(home=home, ports=[free_port(), free_port()]))
        monkeypatch.setenv("SLURM_CONF", f"{home}/slurm.conf")
        places = [
            f"--{kind}={home}/{name}"
            for kind, name in [
                ("socket", "munge.socket"),
                ("key-file", "key"),
                ("pid-file", "pid"),
                ("seed-file", "seed"),
            ]
        ]
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", *places])]
        try:
            wait_for(Path(home, "munge.socket").exists)
            daemons += [subprocess.Popen(words) for words in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"])]
            wait_for(lambda: say("sinfo", "-h", "-p", "low", "-o", "%T") == "idle")
            yield
        finally:
            say("scancel", "--user=root", "--signal=KILL", "--full")
            for daemon in daemons[::-1]:
                daemon.kill()
                daemon.wait()


def drained():
    return not say("squeue", "-h")


def output(directory="run"):
    return "".join(path.read_text() for path in sorted(Path(directory).glob("slurm-*.out")))


@pytest.mark.slow
def test_job_after_job_on_two_tasks(slurm, monkeypatch):
    """Each job has a minute, of which the margin leaves 40 s and the wall time less."""
    directory = "it's a $(touch x) %j run"
    esmdriver.run(bucket(directory="whole", compute={"device": "cpu"}))
    monkeypatch.setenv("TOY", "slow@0.3")
    namelist = bucket(directory=directory, compute={"processes": 2, "walltime": "11s", "device": "cpu"})
    assert "Submitted job 1" in cli("submit", save(namelist), "--", "--partition", "low", "--comment=two words").stdout
    wait_for(drained, 240)
    facts = esmdriver.status(directory)
    assert facts["state"] == "finished" and len(facts["legs"]) > 1 and facts["legs"][0]["processes"] == 2
    assert_same("whole", directory)
    assert not list(Path().rglob("x"))


@pytest.mark.parametrize("partition", [pytest.param("low", marks=pytest.mark.slow), "harsh"])
def test_pre_emption(slurm, monkeypatch, partition):
    esmdriver.run(bucket(directory="whole"))
    monkeypatch.setenv("TOY", "slow@0.2")
    jobs.submit(jobs.write_job(bucket(), options=[f"--partition={partition}"])[0])
    wait_for(lambda: len(restarts()) > 1)
    say("sbatch", "--partition=high", "--ntasks=2", "--wrap=true")
    wait_for(drained, 180)
    assert [leg["outcome"] for leg in esmdriver.status("run")["legs"]] == ["stopped by SIGTERM", "finished"], output()
    assert_same("whole", "run")


def test_the_end_of_the_allocation_then_scancel(slurm, monkeypatch):
    monkeypatch.setenv("TOY", "slow@13")  # Two more such steps do not fit in a minute.
    jobs.submit(jobs.write_job(bucket(), options=["--time=1"])[0])
    wait_for(lambda: "Submitted batch job 2" in output(), 90)
    assert esmdriver.status("run")["legs"][0]["outcome"] == "stopped by the end of the Slurm allocation"
    wait_for(lambda: say("squeue", "-h", "-j", "2", "-o", "%T") == "RUNNING" and Path("run/slurm-2.out").exists())
    wait_for(lambda: say("squeue", "-h", "-s", "-j", "2", "-o", "%i").count("2.0"))
    say("scancel", "2")
    wait_for(drained)
    assert "cancelled, so no other follows" in output() and not Path("run/slurm-3.out").exists()


def test_edits_are_kept_and_a_job_without_progress_is_the_last(slurm):
    script, _ = jobs.write_job(bucket())
    script.write_text(script.read_text().replace("-m esmdriver run submitted.yaml", "-c 'exit(75)'"))
    assert jobs.write_job(bucket()) == (script, True)
    jobs.submit(script)
    wait_for(drained)
    assert "saved no new restart" in output() and not Path("run/slurm-2.out").exists()


@pytest.mark.slow
def test_a_campaign_on_workers_in_slurm_jobs(slurm):
    pytest.importorskip("dask_jobqueue")
    jobs = {"cores": 1, "memory": "2GB", "walltime": "00:05:00", "job_directives_skip": ["--mem"], "interface": "lo"}
    assert (
        "refuses"
        in cli("run", save(hindcasts(compute={"scheduler": {"slurm": jobs | {"queue": "no"}}})), code=2).stderr
    )
    cli("run", save(hindcasts(compute={"scheduler": {"slurm": jobs}, "processes": 2})))
    require_right(esmdriver.open_run("run"))
    assert "Register worker" in output(".") or "Start worker" in output(".")
    wait_for(drained)


def test_a_submitted_campaign(slurm):
    cli("submit", save(hindcasts(compute={"processes": 2})))
    wait_for(drained, 120)
    require_right(esmdriver.open_run("run"))


def test_a_requeued_job_still_has_a_successor(slurm):
    """Each job has time for one step."""
    cli("submit", save(bucket(length="4d", compute={"walltime": "1s", "device": "cpu"})), "--dry-run")
    say("sbatch", "--chdir=run", "run/job.sh")
    wait_for(lambda: say("squeue", "-h", "-o", "%T") == "RUNNING")
    say("scontrol", "requeue", "1")
    wait_for(lambda: say("squeue", "-h", "-j", "1", "-o", "%T") == "PENDING")
    say("scontrol", "update", "JobId=1", "StartTime=now+7")  # Until then, Slurm holds its credential revoked.
    wait_for(drained, 150)
    assert esmdriver.open_run("run").finished and Path("run/slurm-3.out").exists()


def test_a_run_in_an_interactive_shell_and_a_submitted_training(slurm):
    typed = shlex.join(command("run", save(bucket(length="3d")))) + " >said 2>&1; echo $? >code"
    terminal, own = pty.openpty()
    shell = subprocess.Popen(["srun", "-n", "2", "--pty", "bash", "-c", typed], stdin=own, stdout=own, stderr=own)
    try:
        wait_for(lambda: Path("code").exists() and Path("code").read_text(), 60)
    finally:
        shell.kill()
        say("scancel", "--me")
        os.close(terminal)
        os.close(own)
    assert Path("code").read_text() == "0\n", Path("said").read_text()
    assert esmdriver.open_run("run").provenance["legs"][0]["processes"] == 1
    cli("submit", save(training("phyoceancast", slab_data("slab"), [{"epochs": 1, "samples": 4}])))
    assert "#SBATCH --cpus-per-task=2" in Path("train/job.sh").read_text()
    wait_for(drained, 90)
    assert Path("train/weights.safetensors").exists(), output("train")


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,9],cpu1", "gpu03"), ("a,b", "a"), ("r[1-2]n[07,09]", "r1n07")]
)
def test_the_first_node_is_found_without_scontrol(nodes, first):
    assert launch._first_host(nodes) == first
