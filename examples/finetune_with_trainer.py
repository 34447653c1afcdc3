"""Fine-tunes a patched Qwen3 with transformers' Trainer, beside the stock model, and compares the losses.

    python examples/finetune_with_trainer.py --lora

The model is small, with random weights, unless you name one with --model. Needs `pip install ".[transformers]"
accelerate`, and peft for --lora.
"""

import argparse
import tempfile

import torch
import transformers as hf

import flashnorm

ON_GPU = torch.cuda.is_available()
WIDTH, LENGTH = (1024, 512) if ON_GPU else (64, 24)


def load(arguments: argparse.Namespace) -> torch.nn.Module:
    hf.set_seed(0)
    if arguments.model:
        model = hf.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    else:
        sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "head_dim": WIDTH // 8, "vocab_size": 256}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
        model = hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes, **heads, num_hidden_layers=2))
    if not arguments.lora:
        return model
    import peft  # noqa: PLC0415

    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=64, target_modules="all-linear"))


def examples(count: int) -> list[dict[str, torch.Tensor]]:
    """Each counts up from a random start, and is padded on the right."""
    generator, columns = torch.Generator().manual_seed(0), torch.arange(LENGTH)
    tokens = (torch.randint(256, (count, 1), generator=generator) + columns) % 256
    real = columns < torch.randint(LENGTH // 2, LENGTH + 1, (count, 1), generator=generator)
    rows = zip(tokens, real.long(), tokens.masked_fill(~real, -100), strict=True)
    return [dict(zip(("input_ids", "attention_mask", "labels"), row, strict=True)) for row in rows]


def train(model: torch.nn.Module, steps: int) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=16,
            learning_rate=0.1 / WIDTH,
            bf16=ON_GPU,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=ON_GPU,
        )
        trainer = hf.Trainer(model, settings, train_dataset=examples(16 * steps))
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a name on the hub, or a folder")
    parser.add_argument("--lora", action="store_true", help="train adapters on all linear layers")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    patched = flashnorm.patch(load(arguments))
    ours = train(patched, arguments.steps)
    print(flashnorm.explain(patched))  # of the Trainer's last step
    stock = train(load(arguments), arguments.steps)

    print("\nstep   stock  patched")
    for step, (expected, loss) in enumerate(zip(stock, ours, strict=True), 1):
        print(f"{step:4} {expected:7.4f} {loss:8.4f}")
    gap = float((ours - stock).abs().max() / stock[0])
    if not (gap < (1e-2 if ON_GPU else 1e-4) and ours[-1] < ours[0]):
        raise SystemExit("The losses differ, or do not fall.")
    print(f"The curves agree within {gap:.1e}.")


if __name__ == "__main__":
    main()
