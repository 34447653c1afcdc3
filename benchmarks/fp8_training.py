"""Trains a small Qwen3 on the bytes of Python's own sources, in bf16 with two seeds and in both FP8 modes:
python -m benchmarks.fp8_training"""

import argparse
import json
import sysconfig
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import flashnorm
from benchmarks.workload import require_gpu
from flashnorm.runtime import trust

RUNS = {"bf16": (0, False), "bf16, another seed": (1, False), 'fp8="backward"': (0, "backward"), "fp8=True": (0, True)}
# 34M parameters
CONFIG = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "vocab_size": 256, "head_dim": 64}
CONFIG |= {"num_attention_heads": 8, "num_key_value_heads": 8, "use_cache": False}
_EVALUATIONS = 10


def sources(length: int) -> tuple[Tensor, Tensor]:
    """Rows to train on, and rows of every fiftieth file."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(
        x for x in root.rglob("*.py") if not {"site-packages", "dist-packages"} & {*x.relative_to(root).parts}
    )
    texts = [b"".join(x.read_bytes() for i, x in enumerate(paths) if (i % 50 == 0) == held) for held in (False, True)]
    train, held_out = [torch.frombuffer(bytearray(x), dtype=torch.uint8).unfold(0, length, length) for x in texts]
    return train, held_out


def curve(
    config: dict[str, Any], data: tuple[Tensor, Tensor], seed: int, fp8: Any, steps: int, rows: int
) -> list[float]:
    """The held-out loss, at even intervals. All runs see the same batches; the seed draws the weights."""
    (train, held_out), order, losses = data, torch.Generator().manual_seed(0), []
    torch.manual_seed(seed)
    model = flashnorm.patch(hf.Qwen3ForCausalLM(hf.Qwen3Config(**config)).to(train.device), loss=True, fp8=fp8)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = hf.get_cosine_schedule_with_warmup(optimiser, steps // 15, steps)

    def loss_of(ids: Tensor) -> Tensor:
        with torch.autocast(ids.device.type, torch.bfloat16):
            return model(ids.long(), labels=ids.long()).loss

    for step in range(1, steps + 1):
        loss_of(train[torch.randint(len(train), (rows,), generator=order)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step(), schedule.step(), optimiser.zero_grad()
        if step % (steps // _EVALUATIONS) == 0:
            with torch.no_grad():
                losses.append(float(torch.stack([*map(loss_of, held_out.split(rows)[:-1][:16])]).mean()))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_training", description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="of 32 rows of 512 bytes; default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="default: %(default)s")
    arguments = parser.parse_args()
    require_gpu()
    arguments.out.mkdir(parents=True, exist_ok=True)
    (train, held_out), curves = sources(512), {}
    for name, (seed, fp8) in RUNS.items():
        with flashnorm.backend("fused"), trust.forced():  # at this width, the plan would prefer 16 bits
            curves[name] = curve(CONFIG, (train.cuda(), held_out.cuda()), seed, fp8, arguments.steps, 32)
        print(f"{name}: {curves[name][-1]:.4f}, {curves[name][-1] / curves['bf16'][-1] - 1:+.2%}", flush=True)
        (arguments.out / "fp8_training.json").write_text(json.dumps(curves, indent=1) + "\n")


if __name__ == "__main__":
    main()
