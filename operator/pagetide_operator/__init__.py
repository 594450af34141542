"""The Kubernetes operator: turns an LLMService into pods, and scales them."""
