"""The errors of a trained model's logits and gradients in bf16 and in both FP8 modes, against its run in fp32:
python -m benchmarks.fp8_checkpoint"""

import argparse
import copy
import statistics
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

import flashnorm
from benchmarks import report
from benchmarks.workload import require_gpu
from flashnorm.runtime import trust
from flashnorm.verify.accuracy import Error

MODES = {"flashnorm in bf16": False, 'fp8="backward"': "backward", "fp8=True": True}
COLUMNS = ["Run", "Loss", "Logits", "KL", "Same top word", "All gradients", "Median matrix", "Worst matrix"]


class Step(NamedTuple):
    loss: float
    logits: Tensor
    gradients: list[Tensor]  # of the matrices


def step_of(model: nn.Module, ids: Tensor) -> Step:
    with torch.no_grad():
        logits = model(ids, use_cache=False).logits.float()
    loss = model(ids, labels=ids, use_cache=False).loss
    gradients = torch.autograd.grad(loss, [x for x in model.parameters() if x.dim() == 2])
    return Step(loss.item(), logits, [x.float() for x in gradients])


def _error(found: Tensor, exact: Tensor) -> float:
    return Error.of(found, exact).whole


def cells(step: Step, exact: Step) -> list[str]:
    logprobs = [x.logits.flatten(0, 1).log_softmax(-1) for x in (step, exact)]
    divergence = F.kl_div(*logprobs, reduction="batchmean", log_target=True)
    agreement = (step.logits.argmax(-1) == exact.logits.argmax(-1)).float().mean()
    whole = _error(*[torch.cat([x.flatten() for x in one.gradients]) for one in (step, exact)])
    each = [*map(_error, step.gradients, exact.gradients)]
    shares = [f"{x:.1%}" for x in (agreement, whole, statistics.median(each), max(each))]
    return [f"{step.loss:.4f}", f"{_error(step.logits, exact.logits):.1%}", f"{divergence:.4f}", *shares]


def table(stock: nn.Module, ids: Tensor) -> str:
    """`stock` is in fp32."""
    exact, rounded = step_of(stock, ids), copy.deepcopy(stock).bfloat16()
    rows = [["Stock in fp32", f"{exact.loss:.4f}", *[""] * 6], ["Stock in bf16", *cells(step_of(rounded, ids), exact)]]
    for name, fp8 in MODES.items():
        with flashnorm.backend("fused"), trust.forced():  # at a small width, the plan would prefer 16 bits
            rows.append([name, *cells(step_of(flashnorm.patch(rounded, loss=True, fp8=fp8), ids), exact)])
    return report.table(COLUMNS, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_checkpoint", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    name = parser.parse_args().model
    require_gpu()
    ids = hf.AutoTokenizer.from_pretrained(name)("\n".join(topics.values()), return_tensors="pt").input_ids
    stock = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    print(table(stock.cuda(), ids[0, : 8 * 1024].view(8, 1024).cuda()))


if __name__ == "__main__":
    main()
