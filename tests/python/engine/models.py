"""Small transformers models, each with the `loss` that compare.py wants."""

import peft
import torch
from compare import seeded
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    LlamaConfig,
    LlamaForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

VOCABULARY = 23


def tokens(key, length=5):
    return torch.randint(2, VOCABULARY, (3, length), generator=seeded(key))


class Bert(BertForSequenceClassification):
    def __init__(self):
        sizes = {"hidden_size": 10, "intermediate_size": 13, "num_hidden_layers": 3, "num_attention_heads": 2}
        dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = BertConfig(
            vocab_size=VOCABULARY, max_position_embeddings=9, initializer_range=0.3, **sizes, **dropouts
        )
        super().__init__(config)

    def loss(self, run, key):
        return run(input_ids=tokens(key), labels=tokens(key)[:, 0] % 2).loss


class T5(T5ForConditionalGeneration):
    def __init__(self):
        sizes = {"d_model": 10, "d_kv": 3, "d_ff": 13, "num_layers": 2, "num_heads": 2}
        super().__init__(T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes))

    def loss(self, run, key):
        return run(input_ids=tokens(key), labels=tokens(key + 1, 4)).loss


class Llama(LlamaForCausalLM):
    def __init__(self):
        sizes = {"hidden_size": 12, "intermediate_size": 13, "num_hidden_layers": 3, "num_attention_heads": 2}
        super().__init__(
            LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, initializer_range=0.3, **sizes)
        )

    def loss(self, run, key):
        return run(input_ids=tokens(key), labels=tokens(key), use_cache=False).loss


def with_lora(model):
    lora = peft.LoraConfig(
        r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, lora)
