"""Pure builders of the objects that an LLMService owns."""
