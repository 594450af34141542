from tests.support.tokenizer_fixtures import chat_tokenizer, model_directory, tokenizer  # noqa: F401
