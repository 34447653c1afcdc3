"""Times a step of TRL's SFT and DPO trainers, with TRL's head and with ours: python -m benchmarks.post_training"""

import argparse
import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
import peft
import tokenizers
import torch
import transformers as hf
import trl

import flashnorm
from benchmarks import report
from benchmarks.models import qwen3_config
from benchmarks.workload import require_gpu
from flashnorm.verify import timing

CASES = ("sft", "sft-lora", "dpo", "dpo-lora")
CONTENDERS = {"TRL": None, "flashnorm, TRL's head": {"loss": False}, "flashnorm": {"loss": True}}


def _batch(case: str, ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """SFT learns every token. DPO's rows are pairs, and the first quarter of each is its prompt."""
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if case.startswith("sft"):
        return inputs | {"labels": ids}
    return inputs | {"completion_mask": (inputs["attention_mask"].cumsum(1) > ids.shape[1] // 4).long()}


def step_of(case: str, stock: Any, ids: torch.Tensor, patch: dict[str, bool] | None, folder: str) -> timing.Step:
    """The trainer's own loss and metrics, and the backward. As in `benchmarks.models`, there is no optimiser and no
    checkpointing. The trainer gets a row of data only because it needs one to be built."""
    model, more = copy.deepcopy(stock), {}
    if patch is not None:
        flashnorm.patch(model, **patch)
    if case.endswith("lora"):
        more["peft_config"] = peft.LoraConfig(r=16, target_modules="all-linear")
    elif case == "dpo":
        more["ref_model"] = copy.deepcopy(model)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, unk_token="<end>"))
    more["processing_class"] = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")
    is_sft = case.startswith("sft")
    columns = ["text"] if is_sft else ["prompt", "chosen", "rejected"]
    kind, config = (trl.SFTTrainer, trl.SFTConfig) if is_sft else (trl.DPOTrainer, trl.DPOConfig)
    settings = config(folder, bf16=False, gradient_checkpointing=False, use_cpu=not ids.is_cuda, report_to=[])
    trainer = kind(
        model, args=settings, train_dataset=datasets.Dataset.from_dict({x: ["<end>"] for x in columns}), **more
    )
    model, inputs = trainer.model.train(), _batch(case, ids)
    parameters = [x for x in model.parameters() if x.requires_grad]
    return lambda: torch.autograd.grad(trainer.compute_loss(model, dict(inputs)), parameters)


def measure(case: str, stock: Any, ids: torch.Tensor) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        steps = {name: step_of(case, stock, ids, patch, folder) for name, patch in CONTENDERS.items()}
    return {
        "Wall clock, ms": {name: time / 1e3 for name, time in timing.wall_microseconds(steps).items()},
        "Sum of the kernels, ms": {x: sum(timing.microseconds_by_kernel(y).values()) / 1e3 for x, y in steps.items()},
        "Peak MiB": {name: timing.peak_bytes(step) / 2**20 for name, step in steps.items()},
    }


def tables(results: dict[str, dict[str, dict[str, float]]]) -> str:
    text = ""
    for title in next(iter(results.values())):
        rows = [[case, *(f"{x[title][name]:.0f}" for name in CONTENDERS)] for case, x in results.items()]
        text += f"\n## {title}\n\n{report.table(['Step', *CONTENDERS], rows)}"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.post_training", description=__doc__)
    parser.add_argument("--only", action="append", choices=CASES, help="may be repeated")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="default: %(default)s")
    arguments = parser.parse_args()
    require_gpu()
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer that is built
    torch.manual_seed(0)
    with torch.device("cuda"):
        stock, ids = hf.Qwen3ForCausalLM(qwen3_config()).bfloat16(), torch.randint(1000, 30000, (8, 2048))
    results = {}
    for case in arguments.only or CASES:
        results[case] = measure(case, stock, ids)
        print(case, results[case], flush=True)
    versions = {x.__name__: x.__version__ for x in (torch, hf, trl)}
    text = f"Qwen3-0.6B in bf16, 8 by 2048; {torch.cuda.get_device_name()}; {versions}\n{tables(results)}"
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "post_training.json").write_text(json.dumps(results, indent=1) + "\n")
    (arguments.out / "post_training.md").write_text(text, encoding="utf-8")
    print(f"{text}\nWritten to {arguments.out}")


if __name__ == "__main__":
    main()
