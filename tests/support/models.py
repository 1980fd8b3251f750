"""Tiny random models, sensitive enough that one wrong eviction shows in the log-probabilities."""

import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB = 384
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ (m.content or '') | trim }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 40}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
ARCHITECTURES = {
    "llama": ("llama", {"num_hidden_layers": 3}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "wide": ("qwen3", {"head_dim": 128, "num_key_value_heads": 4}),  # soon fills a pool
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-window": ("mistral", {"sliding_window": 512}),
    "phi3": ("phi3", {}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 4, "layer_types": [LOCAL, GLOBAL] * 2}),
    # vLLM's cache groups are as large as the rarer kind of layer, so the full layers make two.
    "gemma3-two-groups": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 3, "layer_types": [GLOBAL, LOCAL, GLOBAL]},
    ),
}


def tokenizer():
    """Byte-level, so that each Chinese character takes several tokens."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([random.__doc__, "system user assistant tool order number"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def save(architecture, folder):
    if not folder.exists():
        kind, extra = ARCHITECTURES[architecture]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **COMMON | extra)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, weight in model.named_parameters():
            if "norm" in name or "bias" in name:  # at their defaults, skipping these would not show
                weight.data += 0.2 * torch.randn_like(weight)
        model.save_pretrained(folder)
        tokenizer().save_pretrained(folder)
    return str(folder)


def tokens(count, seed=0):
    return random.Random(f"{count} {seed}").choices(range(2, VOCAB), k=count)
