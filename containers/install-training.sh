#!/bin/bash
# Installs megarl and the GPU libraries into /opt/venv, for both recipes of the training image.
# Its argument is a copy of the checkout. It runs as root, on a CUDA cuDNN development image of Ubuntu.
set -euo pipefail
source=$1
# Compiling flash-attn takes several GB of memory for each job.
export MAX_JOBS=${MAX_JOBS:-8}
# There is no GPU to ask while an image is built. These are A100, H100 and B200.
export TORCH_CUDA_ARCH_LIST='8.0;9.0;10.0' NVTE_CUDA_ARCHS='80;90;100' FLASH_ATTN_CUDA_ARCHS='80;90;100'

apt-get update
# The verbs libraries let NCCL use InfiniBand. The compiler stays, since Triton needs one at run time.
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    build-essential ca-certificates git ibverbs-providers libibverbs1 librdmacm1 python3-venv
rm -rf /var/lib/apt/lists/*

python3 -m venv /opt/uv
/opt/uv/bin/pip install --no-cache-dir uv
# Python would otherwise land in root's home, which Apptainer's users cannot read.
export UV_PYTHON_INSTALL_DIR=/opt/python UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
export VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:/opt/uv/bin:/usr/local/cuda/bin:$PATH
uv venv --python 3.14 /opt/venv

uv pip install "${source}[vllm,datasets,mlflow,tensorboard,wandb]" cmake ninja packaging pybind11 setuptools wheel
# The rest builds against this torch, and must not replace it.
uv pip freeze | grep '^torch==' >/opt/torch-version.txt
compile() { uv pip install --no-build-isolation --constraints /opt/torch-version.txt "$@"; }
compile 'transformer-engine[pytorch,core_cu13]'
compile flash-attn
# PyPI's apex is an unrelated package.
APEX_CPP_EXT=1 APEX_CUDA_EXT=1 compile git+https://github.com/NVIDIA/apex
megarl --help >/dev/null
