"""Under torchrun, mpirun and srun, gloam joins the launcher's ranks and gives one rank's answer."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from torch.distributed import TCPStore

import launching
import layouts
import product
from layouts import EP, PP, TP, TWO_STEPS

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # They exist only inside the two namespaces.


@pytest.fixture
def trains_as_one_rank(tmp_path, glm, dataset, one_rank):
    """Takes the words that go before gloam's own in each process, and perhaps each one's variables."""

    def check(prefixes, layout, environments=None):
        command = product.command(*product.training(glm, dataset, tmp_path / "many", TWO_STEPS, layout))
        with launching.start(tmp_path, [prefix + command for prefix in prefixes], environments) as run:
            run.succeeds()
        layouts.assert_same_run(tmp_path / "many", one_rank(glm, dataset), glm)
        return run.log.read_text()

    return check


def ip(words):
    subprocess.run(["ip", *words.split()], capture_output=True, text=True, check=True)


@pytest.fixture
def machines():
    """Two network namespaces, joined by one cable and to nothing else."""
    names = [f"gloam-test-{os.getpid()}-{side}" for side in "ab"]
    with ExitStack() as cleanup:
        try:
            for name in names:
                ip(f"netns add {name}")
                cleanup.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add name cable type veth peer name cable netns {names[1]}")
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces here: {getattr(error, 'stderr', error)}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/30 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


def test_torchrun_across_two_machines_trains_as_one_rank(machines, trains_as_one_rank):
    def torchrun(node):
        options = f"--nnodes 2 --node-rank {node} --nproc-per-node 2 --master-addr {ADDRESSES[0]} --no-python"
        return ["ip", "netns", "exec", machines[node], sys.executable, "-m", "torch.distributed.run", *options.split()]

    log = trains_as_one_rank([torchrun(0), torchrun(1)], f"{TP} 2 {EP} 4")
    assert "4 ranks (data 2, tensor 2" in log


def test_both_machines_end_and_name_the_other_when_the_cable_is_cut(tmp_path, machines, glm, dataset):
    output = tmp_path / "out"
    command = product.command(*product.training(glm, dataset, output, "--threads 1 --max-steps 100000"))
    commands = [["ip", "netns", "exec", machine, *command] for machine in machines]
    ranks = [variables | {"MASTER_ADDR": ADDRESSES[0]} for variables in launching.by_hand(2)]
    with launching.start(tmp_path, commands, ranks) as run:
        launching.wait_for(lambda: product.steps(output), "the first step")
        ip(f"-n {machines[1]} link set cable down")
        assert run.statuses() == [1, 1]
    errors = [line for line in run.log.read_text().splitlines() if line.startswith("gloam: error:")]
    assert sorted(re.findall(r"rank (\d)", "".join(errors))) == ["0", "1"]
    assert all("cut off from the network" in error for error in errors)


def test_torchrun_serves_both_commands_of_a_script(trains_as_one_rank):
    """The second command meets at the same store as the first, whose keys are still there."""
    options = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {launching.free_port()} --no-python"
    script = ["sh", "-c", '"$@" --seed 1 --max-steps 1 && "$@" --overwrite', "script"]
    log = trains_as_one_rank([[sys.executable, "-m", "torch.distributed.run", *options.split(), *script]], "")
    assert log.count("2 ranks (data 2") == 2


def two_agents(rendezvous, script):
    """The words of two torchruns with a rank each, which runs `script` with its agent's number as $0."""
    port = launching.free_port()

    def agent(node):
        meeting = {
            "static": f"--node-rank {node} --master-addr 127.0.0.1 --master-port {port}",
            "c10d": f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-conf is_host={int(node == 0)}",
        }[rendezvous]
        options = f"--nnodes 2 --max-restarts 1 --local-addr 127.0.0.1 {meeting} --no-python"
        return [sys.executable, "-m", "torch.distributed.run", *options.split(), "sh", "-c", script, str(node)]

    return [agent(0), agent(1)]


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_torchruns_that_count_restarts_differently_still_meet(trains_as_one_rank, rendezvous):
    """An agent counts only the failures of its own ranks. The second one's first rank fails before it has joined."""
    script = 'echo "agent $0 counts $TORCHELASTIC_RESTART_COUNT"; [ $0$TORCHELASTIC_RESTART_COUNT != 10 ] && exec "$@"'
    log = trains_as_one_rank(two_agents(rendezvous, script), "")
    assert set(re.findall(r"agent (\d) counts (\d)", log)) - {("0", "0")} == {("1", "0"), ("1", "1")}


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_two_torchruns_resume_after_a_rank_is_killed(tmp_path, glm, dataset, rendezvous):
    output = tmp_path / "out"
    command = product.command(*product.training(glm, dataset, output, "--max-steps 30 --save-steps 2 --resume"))
    agents = two_agents(rendezvous, 'exec "$@"')
    with launching.start(tmp_path, [agent + command for agent in agents]) as run:
        launching.wait_for((output / "checkpoint-2").exists, "a checkpoint")
        [rank] = launching.Run(run.processes[1:], run.log).ranks()
        os.kill(rank, signal.SIGKILL)
        run.succeeds()
    assert run.log.read_text().count("2 ranks (data 2") == 2
    assert [step["step"] for step in product.steps(output)] == list(range(1, 31))


@pytest.fixture
def agents_store():
    """A store that outlives the ranks, as torchrun's does, and the variables of three ranks that meet there."""
    ranks = [variables | dict(TORCHELASTIC_USE_AGENT_STORE=True) for variables in launching.by_hand(3)]
    store = TCPStore("127.0.0.1", ranks[0]["MASTER_PORT"], is_master=True, wait_for_workers=False)
    yield ranks
    del store


@pytest.mark.parametrize("absent", [0, 2])
def test_ranks_meet_where_others_have_waited_in_vain(tmp_path, glm, dataset, agents_store, trains_as_one_rank, absent):
    """The places of the earlier ranks are still taken, and the absent one's is free."""
    command = product.command(*product.training(glm, dataset, tmp_path / "earlier", "--timeout 3"))
    with launching.start(tmp_path, [command] * 2, agents_store[:absent] + agents_store[absent + 1 :]) as run:
        assert run.statuses() == [1, 1]
        assert f"waiting for rank {absent} to join" in run.only_error()
    late = ["sh", "-c", 'sleep 3; exec "$@"', "script"]
    assert "3 ranks" in trains_as_one_rank([[] if rank == absent else late for rank in range(3)], "", agents_store)


def test_ranks_of_mpirun_train_as_one_rank(trains_as_one_rank):
    if not shutil.which("mpirun.openmpi"):
        pytest.skip("Open MPI is not installed (Debian's openmpi-bin)")
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    log = trains_as_one_rank([mpirun], f"{PP} 2", [{"MASTER_PORT": launching.free_port()}])
    assert "2 ranks (pipeline 2" in log


@pytest.mark.parametrize("numbers", [["SLURM_PROCID"], ["SLURM_PROCID", "PMI_RANK"]], ids=["plain", "pmi2"])
@pytest.mark.parametrize(("tasks_per_node", "nodes"), [("2", "localhost"), ("1(x2)", "127.0.0.[1-2]")])
def test_ranks_meet_by_the_variables_of_srun(trains_as_one_rank, tasks_per_node, nodes, numbers):
    step = dict(
        SLURM_STEP_NUM_TASKS=2,
        SLURM_STEP_TASKS_PER_NODE=tasks_per_node,
        SLURM_STEP_NODELIST=nodes,
        MASTER_PORT=launching.free_port(),
    )
    step |= dict(PMI_SIZE=2) if "PMI_RANK" in numbers else {}
    log = trains_as_one_rank([[], []], "", [step | dict.fromkeys(numbers, rank) for rank in range(2)])
    assert "2 ranks (data 2" in log


def test_the_variables_of_mpich_win_inside_a_slurm_step(trains_as_one_rank):
    """Its mpirun starts one proxy a machine through srun, and the ranks inherit that task's variables."""
    proxy = dict(SLURM_PROCID=0, SLURM_STEP_NUM_TASKS=1, SLURM_STEP_TASKS_PER_NODE=1, SLURM_STEP_NODELIST="localhost")
    shared = proxy | dict(PMI_SIZE=2, MPI_LOCALNRANKS=2, MASTER_PORT=launching.free_port())
    assert "2 ranks (data 2" in trains_as_one_rank([[], []], "", [shared | dict(PMI_RANK=rank) for rank in range(2)])


def test_a_slurm_batch_script_is_not_taken_for_a_rank(trains_as_one_rank):
    log = trains_as_one_rank([[]], "--nproc 2", [dict(SLURM_PROCID=0, SLURM_NTASKS=8, SLURM_JOB_ID=77)])
    assert "2 ranks (data 2" in log
