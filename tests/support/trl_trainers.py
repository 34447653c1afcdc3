"""TRL's own trainers on small random models, with a tokenizer and data in memory."""

import copy

import datasets
import peft
import tokenizers
import torch
import transformers as hf
import trl

import flashnorm
from tests.support.models import VOCABULARY

_WORDS = ["<pad>", "<end>", *[f"w{number}" for number in range(2, VOCABULARY)]]


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: i for i, x in enumerate(_WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def texts(*columns):
    generator = torch.Generator().manual_seed(0)

    def text():
        length = int(torch.randint(3, 10, (), generator=generator))
        return "".join(f" {_WORDS[i]}" for i in torch.randint(2, VOCABULARY, (length,), generator=generator)) + " "

    return datasets.Dataset.from_dict({name: [text() for _ in range(16)] for name in columns})


def sum_of_words(completion_ids, **_):
    return [sum(ids) / VOCABULARY for ids in completion_ids]


def trainer_for(kind, model, folder, lora=False, **settings):
    """A DPO without LoRA gets a copy of the model as its reference."""
    on_gpu, more = model.device.type == "cuda", {}
    common = {"max_steps": 2, "logging_steps": 1, "learning_rate": 1e-3, "per_device_train_batch_size": 4}
    common |= {"use_cpu": not on_gpu, "bf16": on_gpu, "save_strategy": "no", "disable_tqdm": True, "report_to": []}
    columns = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[kind]
    if kind == "GRPO":
        common |= {"num_generations": 2, "max_completion_length": 4}
        more["reward_funcs"] = sum_of_words
    if lora:
        more["peft_config"] = peft.LoraConfig(r=4, target_modules="all-linear")
    elif kind == "DPO":
        more["ref_model"] = copy.deepcopy(model)
    hf.set_seed(0)
    arguments, data = getattr(trl, f"{kind}Config")(str(folder), **common | settings), texts("prompt", *columns)
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer(), **more
    )
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def models_of(trainer):
    return [x for x in (trainer.model, getattr(trainer, "ref_model", None)) if x is not None]


def logged(trainer):
    """Each step's figures, but for times."""
    hf.set_seed(0)
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry or "eval_loss" in entry]
    return [{name: x for name, x in entry.items() if "time" not in name and "second" not in name} for entry in steps]


def train_both(kind, stock, folder, patches_first, **settings):
    """The patched trainer, its log, and the stock one's."""
    model = copy.deepcopy(stock)
    expected = logged(trainer_for(kind, stock, folder, **settings))
    trainer = trainer_for(kind, flashnorm.patch(model, loss=True) if patches_first else model, folder, **settings)
    for late in () if patches_first else models_of(trainer):
        flashnorm.patch(late, loss=True)
    return trainer, logged(trainer), expected


def token_results(model, inputs, call=None):
    """All that TRL's forward gives, and the gradients of a sum in which each token has its own weight."""
    model.zero_grad()
    out = (model if call is None else call)(**inputs, fused_lm_head=True)
    upstream = torch.randn(out.log_probs.shape, generator=torch.Generator().manual_seed(2)).to(out.log_probs)
    (out.loss + ((out.log_probs if out.entropy is None else out.log_probs + out.entropy) * upstream).mean()).backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: x.detach() for name, x in out.items()} | gradients
