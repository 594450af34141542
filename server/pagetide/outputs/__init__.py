"""Token ids to text, logprobs, reasoning and tool calls, for HTTP and `LLM` alike. Imports no torch."""
