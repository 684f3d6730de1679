"""A whole run on a tiny random Qwen3.5: its layers, vision tower, chat template and tool calls."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.support.chats import MARKUP, template
from tests.support.composites import save_composite
from tests.support.envs import write_env
from tests.support.training import outcome, read_rows
from tests.training.test_saved_models import assert_keeps_the_rest, load_whole

pytestmark = pytest.mark.slow

LOOKUP = """
import json
from treegym_sdk import *

CODE = {"properties": {"code": {"$ref": "#/$defs/Code"}}, "$defs": {"Code": {"type": "string"}}}

class Env(Environment):
    '''Pays for looking up codes that end in a high digit.'''

    def tasks(self, split):
        return [{"id": f"{split}-{n}"} for n in range(2)]

    def reset(self, task, seed):
        self.turn = 0
        tool = {"type": "function", "function": {"name": "look", "parameters": CODE}}
        return Observation([user("Look one up.")], tools=[tool])

    def step(self, message):
        self.turn += 1
        calls = message.get("tool_calls") or []
        codes = [json.loads(c["function"]["arguments"])["code"] for c in calls if c["function"]["name"]]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "Found."} for call in calls]
        reward = sum(int(code[-1]) for code in codes) / 10
        return Step(results or [user("Use the tool.")], reward, terminated=self.turn == 3)
"""
CALL = (
    "</think>\n\n<tool_call>\n<function=look>\n<parameter=code>\n{}\n</parameter>\n</function>\n</tool_call>"
)


def tiny_qwen(folder):
    """Its tokens are bytes and whole tool calls, so that random weights call the tool often."""
    level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    calls = [level.pre_tokenize_str(f"\n{CALL.format(code)}")[0][0] for code in range(150)]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = [*special, *sorted(level.alphabet()), *calls]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = level, decoders.ByteLevel()
    core.add_special_tokens(special)
    core.add_tokens(MARKUP)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=template("qwen3_5_think")
    )
    tokenizer.save_pretrained(folder)
    return save_composite(folder, "qwen3_5", len(tokenizer))


def test_it_trains_exactly_resumes_and_keeps_its_architecture(run, tmp_path, capsys):
    model, env = tiny_qwen(tmp_path / "base"), write_env(tmp_path, "lookup", LOOKUP)
    settings = {"train.eval_every": 0}
    for name, steps in (("whole", 2), ("parts", 1), ("parts", 2)):
        run(tmp_path / name, settings, env, model=model, steps=steps, batch=1, max_tokens=3)
    assert "without the tree" not in capsys.readouterr().err

    for row in read_rows(tmp_path / "whole/metrics.jsonl"):
        assert row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0 and row["failed"] == 0
        assert row["tree_tokens"] < row["raw_tokens"] / 2
    assert '"role": "tool"' in json.dumps(read_rows(tmp_path / "whole/episodes.jsonl"))
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert_keeps_the_rest(tmp_path / "whole/model", tmp_path / "base")
    load_whole(AutoModelForImageTextToText, tmp_path / "whole/model")
