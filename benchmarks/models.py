"""Times whole training steps, stock and patched: python -m benchmarks.models"""

import argparse
import contextlib
import copy
import importlib.metadata
import importlib.util
import inspect
import json
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers as hf
from torch import Tensor, nn
from torch._inductor.utils import fresh_cache

import flashnorm
from benchmarks import diffusion, report
from benchmarks.workload import compiled, require_gpu
from flashnorm import Norm, reference
from flashnorm.verify import timing

Inputs = dict[str, Any]
# A step's limit is the time that the stock compiled one spends in these kernels.
_PRODUCTS_AND_ATTENTION = re.compile("nvjet|gemm|cutlass|splitK|sdpa|flash|fmha")
_LANGUAGE_MODELS = hf.Qwen3ForCausalLM, hf.LlamaForCausalLM, hf.GPT2LMHeadModel


class Case(NamedTuple):
    model: nn.Module
    inputs: Inputs
    autocast: bool = False  # with fp32 weights
    is_patchable: bool = True
    trains: bool = True  # otherwise its step is the forward alone


def _tokens(rows: int, length: int) -> Tensor:
    return torch.randint(1000, 30000, (rows, length))


def _padding(rows: int, length: int) -> Tensor:
    """Each row has from a quarter of the tokens to all of them."""
    return (torch.arange(length) < torch.randint(length // 4, length + 1, (rows, 1))).long()


def qwen3_config(layers: int = 28) -> Any:
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    return hf.Qwen3Config(**sizes, head_dim=128, num_hidden_layers=layers, tie_word_embeddings=True)


def _language_model(model: nn.Module, rows: int, length: int) -> Case:
    ids = _tokens(rows, length)
    return Case(model, {"input_ids": ids, "labels": ids, "use_cache": False})


def qwen3(rows: int = 8, layers: int = 28, length: int = 2048) -> Case:
    return _language_model(hf.Qwen3ForCausalLM(qwen3_config(layers)), rows, length)


def qwen3_lora(rows: int = 8, layers: int = 28, length: int = 2048, dropout: float = 0.0) -> Case:
    import peft  # noqa: PLC0415

    case, config = qwen3(rows, layers, length), peft.LoraConfig(r=16, lora_dropout=dropout, target_modules="all-linear")
    return case._replace(model=peft.get_peft_model(case.model, config))


def gpt2(rows: int = 32, layers: int = 12, length: int = 1024) -> Case:
    return _language_model(hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=layers)), rows, length)


def t5(rows: int = 32, layers: int = 12, length: int = 512) -> Case:
    config = hf.T5Config(d_model=768, d_ff=3072, num_heads=12, num_layers=layers, decoder_start_token_id=0)
    inputs = {"input_ids": _tokens(rows, length), "labels": _tokens(rows, length // 4), "use_cache": False}
    return Case(hf.T5ForConditionalGeneration(config), inputs)


def llama(layers: int = 16) -> Case:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=128256, tie_word_embeddings=True)
    return _language_model(hf.LlamaForCausalLM(config), 8, 2048)


def qwen3_8b(layers: int = 4) -> Case:
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = hf.Qwen3Config(**sizes, head_dim=128, num_hidden_layers=layers, vocab_size=32000)
    return Case(hf.Qwen3Model(config), {"input_ids": _tokens(4, 4096), "use_cache": False})


def bert(rows: int = 128, layers: int = 12, length: int = 512, *, padded: bool = False, drops: bool = False) -> Case:
    rates = {} if drops else {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = hf.BertConfig(num_hidden_layers=layers, **rates)
    inputs = {"input_ids": _tokens(rows, length), "labels": torch.randint(2, (rows,))}
    if padded:
        inputs["attention_mask"] = _padding(rows, length)
    return Case(hf.BertForSequenceClassification(config), inputs)


def bert_embedding(layers: int = 12) -> Case:
    inputs = {"input_ids": _tokens(256, 128), "attention_mask": _padding(256, 128)}
    return Case(hf.BertModel(hf.BertConfig(num_hidden_layers=layers)).eval(), inputs, trains=False)


def modernbert(layers: int = 22) -> Case:
    inputs = {"input_ids": _tokens(32, 512), "attention_mask": _padding(32, 512), "labels": torch.randint(2, (32,))}
    config = hf.ModernBertConfig(num_hidden_layers=layers)
    return Case(hf.ModernBertForSequenceClassification(config), inputs, autocast=True)


def whisper(layers: int = 12) -> Case:
    sizes = {"layers": layers, "attention_heads": 12, "ffn_dim": 3072}
    config = hf.WhisperConfig(
        d_model=768, **{f"{x}_{name}": n for x in ("encoder", "decoder") for name, n in sizes.items()}
    )
    inputs = {"input_features": torch.randn(16, 80, 3000).bfloat16(), "labels": _tokens(16, 96), "use_cache": False}
    return Case(hf.WhisperForConditionalGeneration(config), inputs)


def vit(rows: int = 256, layers: int = 12) -> Case:
    inputs = {"pixel_values": torch.randn(rows, 3, 224, 224).bfloat16(), "labels": torch.randint(1000, (rows,))}
    return Case(hf.ViTForImageClassification(hf.ViTConfig(num_hidden_layers=layers, num_labels=1000)), inputs)


class PffnStack(nn.Module):
    """Each block projects a user's 128 context vectors to its keys and values."""

    def __init__(self, layers: int, heads: int = 4) -> None:
        super().__init__()
        self.library, self.heads = reference.__name__, heads
        self.projections = nn.ModuleList(nn.Linear(128 * heads, 2 * 128 * heads) for _ in range(layers))
        self.norms = nn.ModuleList(
            nn.ModuleList([nn.LayerNorm(128 * heads), nn.RMSNorm(128 * heads, 1e-5)]) for _ in range(layers)
        )

    def forward(self, events: Tensor, context: Tensor) -> tuple[Tensor]:
        library = reference if self.library == reference.__name__ else flashnorm
        for projection, norms in zip(self.projections, self.norms, strict=True):
            k, v = projection(context).unflatten(-1, (2, self.heads, 128)).unbind(2)
            q_norm, out_norm = (Norm.from_module(norm, across_heads=True) for norm in norms)
            events = library.flashnorm_attn_func(
                events, k, v, q_norm=q_norm, out_norm=out_norm,
                activation="gelu_tanh", softmax_scale=1.0, inner_residual=True, outer_residual=True,
            )  # fmt: skip
        return (events.float().square().mean(),)


def pffn(rows: int = 384, layers: int = 8) -> Case:
    inputs = {"events": torch.randn(rows, 1024, 4, 128), "context": 0.1 * torch.randn(rows, 128, 512)}
    return Case(PffnStack(layers), {name: x.bfloat16() for name, x in inputs.items()})


def _of_diffusers(build: Callable[..., diffusion.Built], **size: Any) -> Case:
    model, inputs = build(**size)
    inputs = {name: x.bfloat16() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}
    return Case(model, inputs, is_patchable=False)


CASES: dict[str, Callable[..., Case]] = {
    "qwen3": qwen3,
    "qwen3-autocast": lambda **size: qwen3(**size)._replace(autocast=True),
    "qwen3-lora": qwen3_lora,
    "qwen3-lora-dropout": partial(qwen3_lora, dropout=0.05),
    "qwen3-small": partial(qwen3, rows=2),
    "qwen3-tiny": partial(qwen3, rows=1, length=512),
    "llama": llama,
    "qwen3-8b": qwen3_8b,
    "bert": bert,
    "bert-padded": partial(bert, padded=True),
    "bert-dropout": partial(bert, drops=True),
    "bert-dropout-autocast": lambda rows=64, **size: bert(rows, **size, padded=True, drops=True)._replace(
        autocast=True
    ),
    "gpt2": gpt2,
    "t5": t5,
    "bert-embedding": bert_embedding,
    "modernbert": modernbert,
    "whisper": whisper,
    "vit": vit,
    "pffn": pffn,
    **{build.__name__: partial(_of_diffusers, build) for build in (diffusion.sd3, diffusion.wan, diffusion.flux)},
}


def _language_model_in(model: nn.Module) -> Any:
    return next((x for x in model.modules() if isinstance(x, _LANGUAGE_MODELS)), None)


def fuse(model: nn.Module, fp8: Any = False) -> nn.Module:
    if isinstance(model, PffnStack):
        model.library = flashnorm.__name__
        return model
    return flashnorm.patch(model, padding_at_ends=True, loss=_language_model_in(model) is not None, fp8=fp8)


def with_torchao(model: nn.Module) -> nn.Module:
    """Its fastest recipe, which has a scale for each tensor. The head stays in 16 bits, as it advises."""
    from torchao.float8 import convert_to_float8_training  # noqa: PLC0415

    def is_converted(linear: nn.Module, name: str) -> bool:
        return re.search(r"\.\d+\.", name) is not None and all(size % 16 == 0 for size in linear.weight.shape)

    return compile_blocks(convert_to_float8_training(model, module_filter_fn=is_converted))


def with_liger(model: nn.Module) -> Callable[..., Any]:
    """With all its patches. Its RoPE replaces a function for the process, so we put that back after each call."""
    from liger_kernel import transformers as liger  # noqa: PLC0415

    inner = _language_model_in(model)
    names = vars(inspect.getmodule(type(inner)))
    with mock.patch.dict(names):
        getattr(liger, f"apply_liger_kernel_to_{inner.config.model_type}")(model=inner)
        rope = {"apply_rotary_pos_emb": names["apply_rotary_pos_emb"]}

    def call(**inputs: Any) -> Any:
        stock = {name: names[name] for name in rope}
        names.update(rope)
        try:
            return model(**inputs)
        finally:
            names.update(stock)

    return call


def stock_eager(model: nn.Module) -> nn.Module:
    """Under torch 2.11, cuDNN's attention backward crashes on the strided gradient of FLUX's single blocks."""

    def with_contiguous_gradient(_: nn.Module, __: object, out: Tensor) -> None:
        if out.requires_grad:
            out.register_hook(Tensor.contiguous)  # type: ignore[no-untyped-call]

    for block in getattr(model, "single_transformer_blocks", ()):
        block.attn.register_forward_hook(with_contiguous_gradient)
    return model


def compile_blocks(model: nn.Module, backend: str = "inductor", **options: Any) -> nn.Module:
    """Each block and the loss on its own, as torchtitan and diffusers advise."""
    if isinstance(model, PffnStack):
        return compiled(model)
    for module in model.modules():
        if isinstance(module, hf.modeling_layers.GradientCheckpointingLayer) or type(module).__name__.endswith(
            "TransformerBlock"
        ):
            module.compile(dynamic=False, fullgraph=True, backend=backend, options=options or None)
        elif isinstance(module, _LANGUAGE_MODELS):
            module.loss_function = compiled(module.loss_function)
    return model


STOCK, OURS, BACKEND = "Stock, compiled", "flashnorm, compiled", "The backend"
CONTENDERS: dict[str, Callable[[nn.Module], Callable[..., Any]]] = {
    "Stock, eager": stock_eager,
    STOCK: compile_blocks,
    "Liger, eager": with_liger,
    "flashnorm, eager": fuse,
    OURS: lambda model: compile_blocks(fuse(model)),
    BACKEND: partial(compile_blocks, backend="flashnorm"),
}
FP8_CONTENDERS = {
    "torchao, compiled": with_torchao,
    'flashnorm, fp8="backward"': partial(fuse, fp8="backward"),
    "flashnorm, fp8=True": partial(fuse, fp8=True),
    f'{BACKEND}, fp8="backward"': partial(compile_blocks, backend="flashnorm", fp8="backward"),
    f"{BACKEND}, fp8=True": partial(compile_blocks, backend="flashnorm", fp8=True),
}


def steps_of(case: Case, contender: str) -> tuple[timing.Step, timing.Step]:
    """A training step, and the forward alone."""
    model = copy.deepcopy(case.model).to(torch.float32 if case.autocast else torch.bfloat16)
    call, parameters = (
        (CONTENDERS | FP8_CONTENDERS)[contender](model),
        [x for x in model.parameters() if x.requires_grad],
    )

    def forward() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=case.autocast):
            result = call(**case.inputs)[0]
        return result if result.dim() == 0 else result.mean()

    alone = torch.no_grad()(forward)
    return (lambda: torch.autograd.grad(forward(), parameters)) if case.trains else alone, alone


def _on_gpu(name: str) -> Case:
    with torch.device("cuda"):
        return CASES[name]()


def measure_compilation(case: Case, rounds: int = 2) -> dict[str, float]:
    """Seconds for the first training step, with Inductor's caches empty. The best round counts, since the first also
    pays for imports and for our kernels."""
    times: dict[str, list[float]] = {STOCK: [], BACKEND: []}
    for contender in [*times] * rounds:
        torch.compiler.reset()
        step = steps_of(case, contender)[0]
        with fresh_cache():
            start = time.perf_counter()
            step()
            times[contender].append(time.perf_counter() - start)
    return {contender: min(found) for contender, found in times.items()}


def measure_training(name: str, contenders: list[str]) -> dict[str, dict[str, float]]:
    """On the default backend."""
    torch.compiler.reset()
    case = _on_gpu(name)
    is_served = isinstance(_language_model_in(case.model), (hf.Qwen3ForCausalLM, hf.LlamaForCausalLM))
    has_liger = is_served and importlib.util.find_spec("liger_kernel") is not None
    left_out = ("Liger",) * (not has_liger) + ("flashnorm",) * (not case.is_patchable)
    both = {x: steps_of(case, x) for x in contenders if not x.startswith(left_out)}
    steps, forwards = ({x: pair[i] for x, pair in both.items()} for i in range(2))
    sampling = {} if case.is_patchable else timing.wall_microseconds(forwards)
    walls, kernels = (
        timing.wall_microseconds(steps),
        {x: timing.microseconds_by_kernel(step) for x, step in steps.items()},
    )
    limit = sum(
        time
        for kernel, time in kernels[STOCK if STOCK in steps else next(iter(steps))].items()
        if _PRODUCTS_AND_ATTENTION.search(kernel)
    )
    return {
        "Wall clock, ms": {contender: time / 1e3 for contender, time in walls.items()},
        "Wall clock, percent of the limit": {contender: 100 * time / limit for contender, time in walls.items()},
        "The forward alone, ms": {contender: time / 1e3 for contender, time in sampling.items()},
        "Sum of the kernels, ms": {contender: sum(times.values()) / 1e3 for contender, times in kernels.items()},
        "Peak MiB": {contender: timing.peak_bytes(step) / 2**20 for contender, step in steps.items()},
    }


def compilation() -> dict[str, dict[str, float]]:
    return {name: measure_compilation(_on_gpu(name)) for name in ("sd3", "wan", "vit")}


STUDIES = {"compile-time": ("Seconds for the first step", compilation)}


def tables(results: dict[str, Any]) -> str:
    text = f"{results['gpu']}; {results['versions']}\n"
    training = {name: figures for name, figures in results.items() if name in CASES}
    sections = {title: {n: x[title] for n, x in training.items()} for title in next(iter(training.values()), ())}
    sections |= {title: results[name] for name, (title, _) in STUDIES.items() if name in results}
    for title, rows in sections.items():
        columns = [x for x in (*CONTENDERS, *FP8_CONTENDERS) if any(x in row for row in rows.values())]
        cells = [[name, *(f"{row[x]:.0f}" if x in row else "" for x in columns)] for name, row in rows.items()]
        text += f"\n## {title}\n\n{report.table(['Model', *columns], cells)}"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--only", action="append", choices=[*CASES, *STUDIES], help="may be repeated")
    parser.add_argument("--compiled", action="store_true", help="leave out the eager contenders")
    parser.add_argument("--without", action="append", choices=CONTENDERS, default=[], help="a contender to leave out")
    parser.add_argument("--fp8", action="store_true", help="add our FP8 modes, and torchao's if it is installed")
    parser.add_argument("--no-cudnn", action="store_true", help="keep PyTorch's attention off cuDNN's kernels")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="default: %(default)s")
    arguments = parser.parse_args()
    require_gpu()
    torch._dynamo.config.recompile_limit = 64  # all contenders compile the same blocks' code
    if arguments.no_cudnn:
        torch.backends.cuda.enable_cudnn_sdp(False)
    arguments.out.mkdir(parents=True, exist_ok=True)
    versions = {"torch": torch.__version__, "transformers": hf.__version__}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["liger-kernel"] = importlib.metadata.version("liger-kernel")
    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "versions": versions}
    contenders = [
        x for x in ([STOCK, OURS, BACKEND] if arguments.compiled else CONTENDERS) if x not in arguments.without
    ]
    if arguments.fp8:
        contenders += [x for x in FP8_CONTENDERS if "torchao" not in x or importlib.util.find_spec("torchao")]
    for name in arguments.only or [*CASES, *STUDIES]:
        torch.manual_seed(0)
        results[name] = STUDIES[name][1]() if name in STUDIES else measure_training(name, contenders)
        print(name, results[name], flush=True)
        (arguments.out / "models.json").write_text(json.dumps(results, indent=1) + "\n")
    (arguments.out / "models.md").write_text(tables(results), encoding="utf-8")
    print(f"\n{tables(results)}\nWritten to {arguments.out}")


if __name__ == "__main__":
    main()
