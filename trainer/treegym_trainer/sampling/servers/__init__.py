"""Inference servers: starting, placing and routing to them."""
