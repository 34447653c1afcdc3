"""The examples, the command line and the wheel, run as a user would. They take the GPU if there is one."""

import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from flashnorm.runtime import gpu

ROOT = Path(__file__).parent.parent
HAS_KERNELS = gpu.missing() is None
ON_HOPPER = HAS_KERNELS and gpu.generation(0) == "sm90"


def python(*arguments, **options):
    options = {"cwd": ROOT} | options
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False, **options)


@pytest.mark.parametrize(
    ("arguments", "last_words"),
    [
        (["examples/demo.py"], "All within"),
        (["examples/gradient_check.py"], "Passed"),
        (["examples/compare_flash_attn.py"], "flashnorm"),
        (["examples/linear_layers.py"], "gradients agree"),
        (["examples/train_pffn.py", "--steps", "200" if ON_HOPPER else "30"], "curves agree"),
        (["examples/nanogpt.py"], "curves agree"),
        (["examples/finetune_with_trainer.py"], "curves agree"),
        (["examples/finetune_with_trainer.py", "--lora"], "curves agree"),
        (["examples/train_hstu.py"], "curves agree"),
        pytest.param(["examples/generate.py", "--tokens", "8"], "are the same", marks=pytest.mark.sweep),
        pytest.param(["examples/dpo_with_trl.py"], "curves agree", marks=pytest.mark.sweep),
        pytest.param(["examples/dpo_with_trl.py", "--lora"], "curves agree", marks=pytest.mark.sweep),
    ],
)
def test_examples(arguments, last_words):
    child = python(*arguments)
    assert child.returncode == 0, child.stdout + child.stderr
    assert last_words in child.stdout.splitlines()[-1]


def torchrun(*program):
    """On one GPU rank, or else on two CPU ranks."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={1 if torch.cuda.is_available() else 2}", *address
    child = python(*launcher, *program, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"})
    assert child.returncode == 0, child.stdout + child.stderr
    return child


def test_dtensors():
    assert "All agree" in torchrun("-m", "tests.support.sharded_program").stdout


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_distributed_training(parallel):
    child = torchrun("examples/train_distributed.py", f"--parallel={parallel}", *["--compile"] * ON_HOPPER)
    # On a GPU, DDP runs under autocast, where both norms take a pass that rounds the fp32 residual stream.
    assert child.stdout.count("2 layers: fused") == (4 if ON_HOPPER and parallel == "ddp" else 6), child.stdout
    assert "curves agree" in child.stdout


def test_the_compiler_backend_under_ddp_and_fsdp():
    assert "All agree" in torchrun("-m", "tests.support.compiled_program").stdout


def test_ring_attention():
    assert "agree with attention over the whole sequence" in torchrun("examples/ring_attention.py").stdout


@pytest.mark.skipif(not HAS_KERNELS, reason="needs a Hopper or Blackwell GPU")
@pytest.mark.parametrize(("limit", "status", "words"), [("300", 0, "1 passed"), ("0.1", 1, "no result after 0.1 s")])
def test_verify_and_its_time_limit(limit, status, words, tmp_path):
    environment = os.environ | {"FLASHNORM_CACHE_DIR": str(tmp_path)}  # a failure must not go on record
    child = python("-m", "flashnorm", "verify", "--only", "pffn", "--timeout", limit, env=environment)
    assert (child.returncode, words in child.stdout) == (status, True), child.stdout + child.stderr


@pytest.mark.parametrize("program", [["-m", "flashnorm", "verify"], ["-m", "benchmarks"]])
def test_what_needs_a_gpu_says_so(program):
    child = python(*program, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert child.returncode != 0
    assert "GPU" in child.stderr
    assert "Traceback" not in child.stderr


@pytest.mark.parametrize(
    ("block", "check"),
    [
        (1, "assert hasattr(model.model.layers[0], 'flashnorm_recipe')"),
        (2, "assert out.isfinite().all() and weight.grad.any()"),
    ],
)
def test_the_readmes_code_runs(block, check):
    code = (ROOT / "README.md").read_text(encoding="utf-8").split("```python")[block].split("```")[0]
    child = python("-W", "error::UserWarning:__main__", "-c", code + check)
    if "OSError" in child.stderr and "from_pretrained" in child.stderr:
        pytest.skip("cannot download the model")
    assert child.returncode == 0, child.stderr


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "flashnorm", source / "flashnorm")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    built = python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    assert built.returncode == 0, built.stdout + built.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {p.relative_to(site) for p in site.rglob("*.py")} == {
        p.relative_to(ROOT) for p in ROOT.glob("flashnorm/**/*.py")
    }
    demo = f"import flashnorm, runpy; print(flashnorm.__file__); runpy.run_path({str(ROOT / 'examples/demo.py')!r})"
    child = python("-c", demo, cwd=site)
    assert child.returncode == 0, child.stderr
    assert child.stdout.startswith(str(site))
