"""jobs/mpijob.yaml. No cluster runs it, so it is checked against its schema and against our own command."""

import jsonschema
import kubernetes_validate
import pytest
import yaml

from tests.harness import processes


def record(required=(), **fields):
    return {"type": "object", "properties": fields, "required": list(required), "additionalProperties": False}


COUNT, TEXT, FLAG = {"type": "integer", "minimum": 0}, {"type": "string"}, {"type": "boolean"}
REPLICA = record(
    ["template"], replicas=COUNT, restartPolicy={"enum": ["Never", "OnFailure"]}, template={"type": "object"}
)
# The fields of the MPI Operator's API v2beta1. It is in no Python package, unlike that of the pods.
MPI_JOB = record(
    ["apiVersion", "kind", "metadata", "spec"],
    apiVersion={"const": "kubeflow.org/v2beta1"},
    kind={"const": "MPIJob"},
    metadata=record(["name"], name=TEXT),
    spec=record(
        ["mpiReplicaSpecs"],
        slotsPerWorker=COUNT,
        runLauncherAsWorker=FLAG,
        sshAuthMountPath=TEXT,
        launcherCreationPolicy={"enum": ["AtStartup", "WaitForWorkersReady"]},
        mpiImplementation={"enum": ["OpenMPI", "Intel", "MPICH"]},
        runPolicy=record(
            cleanPodPolicy={"enum": ["All", "Running", "None"]},
            ttlSecondsAfterFinished=COUNT,
            activeDeadlineSeconds=COUNT,
            backoffLimit=COUNT,
            suspend=FLAG,
        ),
        mpiReplicaSpecs=record(["Launcher"], Launcher=REPLICA, Worker=REPLICA),
    ),
)
MANIFEST = yaml.safe_load((processes.ROOT / "jobs/mpijob.yaml").read_text())
REPLICAS = MANIFEST["spec"]["mpiReplicaSpecs"]


def test_job_fits_the_operators_schema():
    assert list(jsonschema.Draft202012Validator(MPI_JOB).iter_errors(MANIFEST)) == []


@pytest.mark.parametrize("role", REPLICAS)
def test_pod_fits_the_schema_of_kubernetes(role):
    def validate(spec):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
        kubernetes_validate.validate(pod, kubernetes_validate.latest_version(), strict=True)

    validate(spec := REPLICAS[role]["template"]["spec"])
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(spec | {"misspelt": 1})


def test_launcher_starts_a_rank_for_each_gpu_from_the_operators_host_file(tmp_path):
    (launcher,), (worker,) = (REPLICAS[role]["template"]["spec"]["containers"] for role in ("Launcher", "Worker"))
    hosts = [f"hvdtrain-worker-{index}.hvdtrain.default.svc" for index in range(REPLICAS["Worker"]["replicas"])]
    (tmp_path / "hostfile").write_text(
        "".join(f"{host} slots={MANIFEST['spec']['slotsPerWorker']}\n" for host in hosts)
    )
    (tmp_path / "train.py").touch()
    run, *words = (word.removeprefix("/etc/mpi/") for word in launcher["args"])
    printed = processes.succeed([*processes.HVDTRAIN, run, "--dry-run", *words], cwd=tmp_path).stdout
    gpus = worker["resources"]["limits"]["nvidia.com/gpu"]
    assert f"-np {gpus * len(hosts)} " in printed
    assert ",".join(f"{host}:{gpus}" for host in hosts) in printed
