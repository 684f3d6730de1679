"""Exact training on a prefix tree of tokens: what sequences share is computed once."""

from treegym_trainer.tree.logprobs import tree_logprobs
from treegym_trainer.tree.runner import TreeRunner
from treegym_trainer.tree.sharding import shard
from treegym_trainer.tree.split import split
from treegym_trainer.tree.tree import TokenTree

__all__ = ["TokenTree", "TreeRunner", "shard", "split", "tree_logprobs"]
