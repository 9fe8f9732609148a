"""The TaskProlog under a real Slurm with one node, whose daemons have namespaces of their own."""

import contextlib
import shutil
import subprocess

import pytest
from harness import CARD_MIB, CONTEXT_MIB, MIB
from harness.deploy import filled
from harness.host import SIMULATED, PrivateHost, as_user
from harness.paths import ROOT
from harness.process import output, wait_until

HOME = "/run/cluster"
UID = 65534
SHARD_MIB = CARD_MIB // 8  # on GPU 0; GPU 1 is cut into two

SLURM_CONF = f"""
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={HOME}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={HOME}/state
SlurmdSpoolDir={HOME}/spool
SlurmctldLogFile={HOME}/slurmctld.log
SlurmdLogFile={HOME}/slurmd.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
GresTypes=gpu,shard
TaskProlog={HOME}/share/gpuquota/slurm/task-prolog
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16 Gres={{gres}}
PartitionName=all Nodes=ALL Default=YES State=UP
"""
TYPED_GPUS = """
Name=gpu Type=fine File=/run/nvidia0
Name=gpu Type=coarse File=/run/nvidia1
Name=shard Count=8 File=/run/nvidia0
Name=shard Count=2 File=/run/nvidia1
"""


class Cluster(PrivateHost):
    def __init__(self, folder):
        super().__init__(folder)
        self.environment["SLURM_CONF"] = f"{HOME}/slurm.conf"

    def install(self, gres, gres_conf):
        home = self.path(HOME)
        shutil.copytree(ROOT / "deploy/slurm", home / "share/gpuquota/slurm")
        shutil.copytree(self.path("/stage"), home / "bin", symlinks=True)
        (home / "slurm.conf").write_text(SLURM_CONF.format(gres=gres))
        (home / "gres.conf").write_text(gres_conf)
        output(self.run("sh", "-ec", f"""
            mkdir -m 1777 /run/jobs
            hostname localhost
            ip link set lo up
            ip address add 127.0.0.2/8 dev lo  # getaddrinfo wants an address besides 127.0.0.1
            ln -s /dev/null /run/nvidia0; ln -s /dev/zero /run/nvidia1
            mungekey --create --keyfile {HOME}/munge.key
            munged --socket {HOME}/munge.socket --key-file {HOME}/munge.key --pid-file {HOME}/munge.pid \
                --log-file {HOME}/munge.log --seed-file {HOME}/munge.seed
            slurmctld; slurmd"""))
        wait_until(lambda: self.run("sinfo", "-ho", "%t").stdout == "idle\n", "slurmd")

    def submitting(self, *command):
        path = f"PATH={HOME}/bin:/usr/bin:/bin"
        return ["env", "-C", "/run/jobs", path, *as_user(UID), *SIMULATED.split(), *command]

    def user(self, *command, **variables):
        return self.run(*self.submitting(*command), env=variables)

    def batch(self, flags, script):
        """Runs a batch job to its end. Gives its id and its stdout."""
        job = output(self.user("sbatch", "--wait", "--parsable", "--error=%j.err", *flags.split(),
                               "--wrap", f"set -e; {script}")).strip()
        return job, self.path(f"/run/jobs/slurm-{job}.out").read_text()

    @contextlib.contextmanager
    def site_settings(self, text):
        settings = self.path("/etc/default/gpuquota-slurm")
        settings.write_text(text + "\n")
        try:
            yield
        finally:
            settings.unlink()

    def quota_of(self, job):
        return self.quota(f"/dev/shm/gpuquota-{UID}/slurm-{job}.ledger")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.install("gpu:fine:1,gpu:coarse:1,shard:10", TYPED_GPUS)
        yield cluster


def test_shards_become_a_limit(cluster):
    assert output(cluster.user("srun", "--gres=shard:3", "fill-gpu")) == filled(3 * SHARD_MIB)


def test_a_task_without_a_gpu_keeps_its_quota_active_until_the_step_ends(cluster):
    task = cluster.start(*cluster.submitting("srun", "--gres=shard:1", "sh", "-c", "echo $SLURM_JOB_ID; cat"),
                         stdin=subprocess.PIPE)
    job = int(task.stdout.readline())
    assert cluster.quota_of(job)["active"]
    task.communicate()
    wait_until(lambda: not cluster.quota_of(job)["active"])


def test_each_gpu_has_its_own_number_of_shards(cluster):
    """With the first GPU taken whole, the shard is one of the second's two."""
    first = cluster.start(*cluster.submitting("srun", "--gres=gpu:fine:1", "sh", "-c", "echo held; cat"),
                          stdin=subprocess.PIPE)
    assert first.stdout.readline() == "held\n"
    result = cluster.user("srun", "--gres=shard:1", "fill-gpu")
    first.communicate()
    assert output(result) == filled(CARD_MIB // 2)


def test_a_job_without_shards_is_left_alone(cluster):
    assert output(cluster.user("srun", "--gres=gpu:1", "fill-gpu", "64")) == f"total {CARD_MIB} taken 64\n"
    assert "gpuquota" not in output(cluster.user("srun", "printenv", "LD_PRELOAD"))


def test_all_steps_and_tasks_share_the_jobs_quota(cluster):
    """The first step to use a GPU has one shard of the job's four, and must not set the limit."""
    job, printed = cluster.batch("--gres=shard:4 --ntasks=4", """
        srun --overlap -n2 --gres=shard:1 fill-gpu 512 done >held &
        until [ "$(wc -l <held)" = 2 ]; do sleep 0.05; done
        cat held
        srun --overlap -n1 --gres=shard:2 fill-gpu
        fill-gpu
        touch done; wait""")
    limit, held = 4 * SHARD_MIB, 2 * (CONTEXT_MIB + 512)
    assert printed == 2 * f"total {limit} taken 512\n" + 2 * filled(limit, held)
    (gpu,) = (gpu for gpu in cluster.quota_of(job)["gpus"] if gpu["peak_bytes"])
    assert gpu["limit_bytes"] == limit * MIB and (limit - 64) * MIB < gpu["peak_bytes"] <= limit * MIB


def test_a_job_submitted_from_a_job_gets_its_own_quota_or_none(cluster):
    _, printed = cluster.batch("--gres=shard:3", """
        fill-gpu 1024 finished >outer &
        until [ -s outer ]; do sleep 0.05; done
        sbatch --wait --quiet --gres=shard:4 -o sharded -e /dev/null --wrap fill-gpu &
        sharded=$!
        sbatch --wait --quiet --gres=none -o plain -e /dev/null --wrap 'CUDA_VISIBLE_DEVICES=1 fill-gpu 64'
        wait $sharded; touch finished; wait
        cat outer sharded plain""")
    assert printed == f"total {3 * SHARD_MIB} taken 1024\n{filled(4 * SHARD_MIB)}total {CARD_MIB} taken 64\n"


def test_the_users_variables_do_not_lift_the_limit(cluster):
    result = cluster.user("srun", "--gres=shard:3", "fill-gpu", GPUQUOTA_MEMORY="15G", GPUQUOTA_MODE="warn",
                          GPUQUOTA_HEADROOM="4G", GPUQUOTA_DIR="/run/jobs", SLURM_SHARDS_ON_NODE="8")
    assert output(result) == filled(3 * SHARD_MIB)


def test_the_site_can_share_compute_too(cluster):
    with cluster.site_settings("compute=burst"):
        job = output(cluster.user("srun", "--gres=shard:3", "printenv", "SLURM_JOB_ID")).strip()
    quota = cluster.quota_of(job)
    assert (quota["compute_percent"], quota["compute_policy"]) == (37.5, "burst")


@pytest.mark.parametrize("setting, cause", [("compute=often", "must be cap or burst"),
                                            ("shards_per_gpu=many", "Set shards_per_gpu")])
def test_a_task_that_cannot_be_limited_does_not_start(cluster, setting, cause):
    with cluster.site_settings(setting):
        result = cluster.user("srun", "--gres=shard:3", "fill-gpu")
    assert result.returncode and cause in result.stdout and "taken" not in result.stdout


def test_gpus_without_types(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.install("gpu:2,shard:8", "Name=gpu File=/run/nvidia[0-1]\nName=shard Count=8\n")
        assert output(cluster.user("srun", "--gres=shard:1", "fill-gpu")) == filled(CARD_MIB // 4)
        with cluster.site_settings("shards_per_gpu='2 6'"):
            assert output(cluster.user("srun", "--gres=shard:1", "fill-gpu")) == filled(CARD_MIB // 2)


def test_the_fractions_of_a_newer_slurm_on_several_nodes(cluster):
    """Here a script gives the controller's answer, for an array whose jobs differ."""
    scontrol = cluster.path("/run/newer/scontrol")
    scontrol.parent.mkdir()
    scontrol.write_text("""#!/bin/sh
[ "$3" = job ] || exec /usr/bin/scontrol "$@"
echo "JobId=999 ArrayJobId=$4
     Nodes=localhost CPU_IDs=0 Mem=0 GRES=shard:4(4/4,0/4)
JobId=$4 ArrayJobId=$4
     Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=shard:3(3/4,0/4)
     Nodes=localhost,n3 CPU_IDs=0 Mem=0 GRES=nic:1(IDX:0),shard:h100:1(0/8,1/4)"
""")
    scontrol.chmod(0o755)
    with cluster.site_settings("PATH=/run/newer:$PATH"):
        assert output(cluster.user("srun", "--gres=shard:3", "fill-gpu")) == filled(CARD_MIB // 4)
