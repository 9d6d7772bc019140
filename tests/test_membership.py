import pytest

from llm import UserError
from llm.cluster.membership import Membership, find

SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}
MPI = {"SIZE": "4", "RANK": "3", "LOCAL_SIZE": "2", "LOCAL_RANK": "1"}
MPI = {f"OMPI_COMM_WORLD_{name}": value for name, value in MPI.items()}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[007-009,012]", "gpu007"), ("a,b[1-3]", "a"), ("r[1-2]n[03,05]-ib", "r1n03-ib")],
)
def test_slurm_node_lists(nodes, first):
    found = find(SLURM | {"SLURM_STEP_NODELIST": nodes})
    assert found.coordinator.split(":")[0] == first
    assert found[1:] == (8, 3, 2, 1)


def test_a_batch_script_or_a_shell_in_an_allocation_is_alone():
    assert find({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None


def test_processes_share_a_nodes_gpus_evenly(monkeypatch):
    monkeypatch.setattr("llm.cluster.membership.has_cuda", lambda: True)
    visible = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    assert Membership("a:1", 4, 3, 2, 1).own_gpus(visible) == [4, 5, 6, 7]
    assert Membership("a:1", 4, 3).own_gpus(visible) is None
    with pytest.raises(UserError, match="3 processes cannot share 8"):
        Membership("a:1", 3, 0, 3, 0).own_gpus(visible)
    assert Membership("a:1", 3, 0, 3, 0).own_gpus(visible | {"JAX_PLATFORMS": "cpu"}) is None
    with pytest.raises(UserError, match="2 processes cannot share 1"):
        Membership("a:1", 2, 0, 2, 0).own_gpus(
            {"CUDA_VISIBLE_DEVICES": "3", "ROPEWALK_LAUNCHER": "9"}
        )


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        (MPI, "set ROPEWALK_COORDINATOR"),
        ({"ROPEWALK_PROCESSES": "2"}, "ROPEWALK_PROCESS must be a whole number"),
        (Membership("a:1", 2, 2).environment(), "no process 2 among 2"),
        ({"ROPEWALK_COORDINATOR": "a:1", "ROPEWALK_PROCESS": "1"}, "ROPEWALK_PROCESSES must"),
    ],
)
def test_an_incomplete_environment_is_refused(variables, cause):
    with pytest.raises(UserError, match=cause):
        find(variables)
