"""Trains a patched Qwen3 with TRL's DPOTrainer, beside the stock model, and compares the losses.

    python examples/dpo_with_trl.py --lora

The model is small, with random weights. It learns to prefer counting up to counting down. Needs `pip install
".[transformers]" "trl==1.21.*"`, and peft for --lora.
"""

import argparse
import copy
import tempfile

import datasets
import tokenizers
import torch
import transformers as hf
import trl

import flashnorm

ON_GPU = torch.cuda.is_available()
WIDTH, LENGTH = (1024, 64) if ON_GPU else (64, 6)
WORDS = ["<pad>", "<end>", *map(str, range(254))]


def load() -> tuple[torch.nn.Module, hf.PreTrainedTokenizerFast]:
    hf.set_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "head_dim": WIDTH // 8, "vocab_size": len(WORDS)}
    config = hf.Qwen3Config(**sizes, num_attention_heads=8, num_key_value_heads=4, num_hidden_layers=2)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: i for i, x in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
    return hf.Qwen3ForCausalLM(config), tokenizer


def preferences() -> datasets.Dataset:
    def count(start: int, step: int) -> str:
        return "".join(f" {(start + step * i) % 254}" for i in range(1, LENGTH))

    rows = [{"prompt": str(x), "chosen": count(x, 1), "rejected": count(x, -1)} for x in range(0, 254, 16)]
    return datasets.Dataset.from_list(rows)


def train(arguments: argparse.Namespace, patches: bool) -> torch.Tensor:
    model, tokenizer = load()
    if patches:
        flashnorm.patch(model, loss=True)
    if arguments.lora:
        import peft  # noqa: PLC0415

        more = {"peft_config": peft.LoraConfig(r=16, lora_alpha=64, target_modules="all-linear")}
    else:
        more = {"ref_model": copy.deepcopy(model)}  # a copy stays patched
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.DPOConfig(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=16,
            learning_rate=0.02 / WIDTH,
            bf16=ON_GPU,
            use_cpu=not ON_GPU,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = trl.DPOTrainer(model, args=settings, train_dataset=preferences(), processing_class=tokenizer, **more)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    if patches:
        print(flashnorm.explain(trainer.model))  # of its last call
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lora", action="store_true", help="train adapters on all linear layers")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    datasets.disable_progress_bars()

    ours, stock = train(arguments, patches=True), train(arguments, patches=False)
    print("\nstep   stock  patched")
    for step, (expected, loss) in enumerate(zip(stock, ours, strict=True), 1):
        print(f"{step:4} {expected:7.4f} {loss:8.4f}")
    gap = float((ours - stock).abs().max() / stock[0])
    if not (gap < (3e-2 if ON_GPU else 1e-4) and ours[-1] < ours[0]):
        raise SystemExit("The losses differ, or do not fall.")
    print(f"The curves agree within {gap:.1e}.")


if __name__ == "__main__":
    main()
