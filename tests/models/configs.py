"""A minimal config.json, for tests that need no weights."""

SMALL_CONFIG = {
    "model_type": "llama",
    "vocab_size": 301,
    "hidden_size": 512,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
}
