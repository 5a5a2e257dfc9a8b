"""Talking to one inference server: ours, vLLM or SGLang."""
