"""Small models whose heads are nested, biased or adapted."""

import peft
import torch
import transformers as hf

from tests.support.architectures import VOCABULARY, small_fields

MODELS = {
    "BERT": hf.BertForMaskedLM,
    "RoBERTa": hf.RobertaForMaskedLM,
    "ModernBERT": hf.ModernBertForMaskedLM,
    "ELECTRA": hf.ElectraForMaskedLM,
    "T5": hf.T5ForConditionalGeneration,
    "BART": hf.BartForConditionalGeneration,
    "Whisper": hf.WhisperForConditionalGeneration,
    "BERT to BERT": hf.EncoderDecoderModel,
}


def small_config(kind, head_dim=8, **settings):
    """With no dropout."""
    defaults = kind()
    rates = {name: 0.0 for name, x in defaults.to_dict().items() if "drop" in name and type(x) is float}
    return kind(**small_fields(defaults, head_dim) | rates | settings)


def model_and_batch(name, head_dim=8, **settings):
    kind, starts = MODELS[name], {"decoder_start_token_id": 1, "pad_token_id": 1}
    if kind is hf.EncoderDecoderModel:
        halves = [small_config(hf.BertConfig, head_dim) for _ in range(2)]
        config = hf.EncoderDecoderConfig.from_encoder_decoder_configs(*halves, **starts)
    else:
        config = small_config(kind.config_class, head_dim, **starts, **settings)
    torch.manual_seed(0)
    model, ids = kind(config).train(), torch.randint(3, VOCABULARY, (3, 19))
    for bias in (model.get_output_embeddings().bias, getattr(model, "final_logits_bias", None)):
        if bias is not None:
            torch.nn.init.normal_(bias)
    inputs = {"input_features": torch.randn(3, 80, 40)} if name == "Whisper" else {"input_ids": ids}
    return model, inputs | {"labels": ids.masked_fill(ids < 40, -100)}


def with_adapted_head(model, **settings):
    torch.manual_seed(4)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["lm_head"], init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config)
