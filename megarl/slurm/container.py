"""The command that runs a node's torchrun inside the training container."""

import os
from pathlib import Path

from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

from megarl.config import packaged
from megarl.config.rewards import PythonRewardConfig
from megarl.config.sandbox import STANDARD_CHECKERS, SandboxConfig
from megarl.config.schema import Config
from megarl.errors import UserError

# Podman passes on only the variables that it is told to. A star ends a prefix.
_PASSED_ON = (
    *("MEGARL_*", "SLURM_*", "HF_*", "NCCL_*", "GLOO_*", "CUDA_*", "OMP_*", "FI_*", "UCX_*"),
    *("PET_*", "TORCH*", "PYTORCH_*", "TRITON_*", "VLLM_*", "FLASHINFER_*", "CUTE_DSL_*", "NVTE_*"),
    *("MLFLOW_*", "WANDB_*"),
)


def container_command(config: Config, cache: Path) -> list[str]:
    """What goes before `python`. It is empty if there is no container."""
    if not (container := config.slurm.container):
        return []
    has_gpus, here = config.slurm.gpus_per_node != 0, Path.cwd()
    folders = _outermost([here, cache, *_folders_in_use(config), *map(_absolute, container.mounts)])
    if awkward := next((folder for folder in folders if set(str(folder)) & set(',:"')), None):
        raise UserError(f"A container cannot mount {awkward}, whose name has a comma, a colon or a quote.")
    if container.runtime == "podman-hpc":
        command = ["run", "--rm", "--pull=never", "--network=host", "--ipc=host", f"--workdir={here}"]
        # A masked /proc would keep the sandbox from mounting its own.
        command += ["--security-opt=unmask=/proc/*", *(["--gpu"] if has_gpus else [])]
        command += [f"--env={name}" for name in _PASSED_ON]
        command += [f"--volume={folder}:{folder}" for folder in folders]
        image = container.image
    else:
        command = ["exec", f"--pwd={here}", *(["--nv"] if has_gpus else [])]
        command += [f"--bind={folder}" for folder in folders]
        image = str(_absolute(container.image))
    return [container.runtime, *command, *container.options, image]


def check_image(config: Config) -> None:
    container = config.slurm.container
    if container and container.runtime != "podman-hpc" and not _absolute(container.image).exists():
        raise UserError(
            f"slurm.container.image is {container.image}, which does not exist. docs/clusters.md says how "
            "to build it."
        )


def job_sandbox(config: Config) -> SandboxConfig:
    """The sandbox as the job will have it. No container runtime is within reach inside a container."""
    sandbox = config.sandbox
    if config.slurm.grading_nodes:
        if sandbox.nodes:
            raise UserError("slurm.grading_nodes sets sandbox.nodes at each start. Leave out one of them.")
        return sandbox.model_copy(update={"srun_options": ("--het-group=1", *sandbox.srun_options)})
    if not config.slurm.container:
        return sandbox
    if sandbox.runtime not in ("auto", "local") or sandbox.image or sandbox.nodes:
        raise UserError(
            "Inside slurm.container, only the local runtime can grade code. Leave out sandbox.runtime, "
            "sandbox.image and sandbox.nodes, or train without the container."
        )
    return sandbox.model_copy(update={"runtime": "local"})


def _folders_in_use(config: Config) -> list[Path]:
    functions = [*config.algorithm.functions]
    functions += [each.function for each in config.rewards or [] if isinstance(each, PythonRewardConfig)]
    functions += [] if config.sandbox.checker in STANDARD_CHECKERS else [config.sandbox.checker]
    functions += [pipeline] if ":" in (pipeline := config.rollout.pipeline or "") else []
    functions += filter(None, [config.reference.function])
    files = [_absolute(function.rpartition(":")[0]) for function in functions]
    data = [_absolute(packaged.data_path(each)) for each in config.data.files]
    files += [path for path in data if path.parent != packaged.FOLDER]  # the image has its own of those
    models = map(_model_folder, filter(None, (config.model.path, config.reference.tokenizer)))
    downloads = [HF_HUB_CACHE, os.environ.get("HF_DATASETS_CACHE", f"{HF_HOME}/datasets")]
    data_sets = map(_absolute, downloads if config.data.uses_hub else [])
    paths = [_absolute(config.run.dir), *models, *data_sets, *(each.parent for each in files)]
    # A link is of no use without what it points to.
    return [*paths, *(path.resolve() for path in paths), *(file.resolve().parent for file in files)]


def _model_folder(path: str) -> Path:
    """A downloaded model's folder holds only links into the rest of the cache."""
    model, downloads = _absolute(path), _absolute(HF_HUB_CACHE)
    return downloads if not model.is_dir() or model.is_relative_to(downloads) else model


def _absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


def _outermost(folders: list[Path]) -> list[Path]:
    return sorted({folder for folder in folders if not set(folder.parents) & set(folders)})
