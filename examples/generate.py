"""Generates from a real checkpoint, stock and patched, and compares the answers and the times.

    python examples/generate.py --model Qwen/Qwen3-0.6B "Why is the sky blue?"

It downloads the model from the Hugging Face Hub, unless --model is a folder. Needs `pip install ".[transformers]"`.
"""

import argparse
import time

import torch
import transformers as hf

import flashnorm

ON_GPU = torch.cuda.is_available()
QUESTIONS = ["What is the capital of France?", "Explain in a few sentences why leaves change colour in autumn."]


def answer(model: hf.PreTrainedModel, batch: hf.BatchEncoding, tokens: int) -> tuple[torch.Tensor, float]:
    """The new tokens, and the seconds that they took. A first, short answer compiles the kernels."""
    model.generate(**batch, max_new_tokens=4, do_sample=False)
    start = time.perf_counter()
    ids = model.generate(**batch, max_new_tokens=tokens, do_sample=False).cpu()
    return ids[:, batch.input_ids.shape[1] :], time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=128 if ON_GPU else 24)
    arguments = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
    model = hf.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    tokenizer = hf.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in arguments.questions]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    expected, stock_seconds = answer(model, batch.to(device), arguments.tokens)
    flashnorm.patch(model)
    ids, seconds = answer(model, batch, arguments.tokens)

    print(flashnorm.explain(model), *tokenizer.batch_decode(ids, skip_special_tokens=True), sep="\n\n")
    print(f"\nStock: {stock_seconds:.2f} s. Patched: {seconds:.2f} s.")
    if torch.equal(ids, expected):
        print("The answers are the same as the stock model's.")
    else:
        print("The answers part from the stock model's, as they do once rounding breaks a near tie the other way.")


if __name__ == "__main__":
    main()
