"""Sampling with exact token ids: chat rendering, the built-in sampler and vLLM. Start at `base.py`."""
