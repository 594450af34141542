"""The OpenAI API: its requests and responses."""
