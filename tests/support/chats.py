"""Real chat templates on one tokenizer, and a conversation with a scripted model."""

import asyncio
import copy
import json
from functools import cache

from tokenizers import AddedToken

from benchmarks.peers import peer_python
from tests.support.tiny import tiny_model
from treegym.config.schema import ModelSettings
from treegym.models.base import Request
from treegym_sdk.messages import as_assistant
from treegym_trainer.chat.template import Chat
from treegym_trainer.models.loading import load_tokenizer
from treegym_trainer.sampling.base import Completion
from treegym_trainer.sampling.policy import Policy

END = "<|im_end|>"
PARAMETERS = {"type": "object", "properties": {"code": {"type": "string", "description": "Python"}}}
TOOLS = [
    {"type": "function", "function": {"name": "run", "description": "Runs it.", "parameters": PARAMETERS}}
]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CONTROL = ["<|eot_id|>", "<end_of_turn>", "</s>", "<｜end▁of▁sentence｜>", "<|end|>", "[TOOL_CALLS]"]


@cache
def template_folder():
    """Models' real templates, from the trl wheel."""
    environment = peer_python("chat-templates", [], no_deps=["trl==1.20.0"]).parents[1]
    return next(environment.glob("lib/*/site-packages/trl/chat_templates"))


def template(name):
    return name if "{%" in name else (template_folder() / f"{name}.jinja").read_text("utf-8")


@cache
def tokenizer():
    """SmolLM2's, with other families' tokens: special ones, and markup that is not special, as in Qwen3."""
    loaded = load_tokenizer(tiny_model())
    loaded.add_tokens([AddedToken(text, normalized=False) for text in MARKUP])
    loaded.add_tokens([AddedToken(text, normalized=False, special=True) for text in CONTROL], True)
    return loaded


def chat_for(name, context_length=4096, schema=None, **arguments):
    tokenizer().chat_template, tokenizer().response_template = template(name), schema
    return Chat(tokenizer(), context_length, arguments)


def ids(*pieces):
    return [id_ for piece in pieces for id_ in tokenizer().encode(piece, add_special_tokens=False)]


def text(token_ids):
    return tokenizer().decode(list(token_ids), clean_up_tokenization_spaces=False)


def rendered(chat, messages, tools):
    """The prompt's text from one pass of the template over the whole conversation."""
    return chat.render_shaped(chat.shape(messages, {}, []), chat.shape_tools(tools), True)[0]


def official(messages, tools=None, **arguments):
    """The template's own rendering, with nothing of ours in between."""
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return tokenizer().apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, tokenize=False, **arguments
    )


class Dialogue:
    """A conversation with a model that says what it is told to."""

    def __init__(self, chat, *messages, tools=(), trained=False, **settings):
        self.messages, self.tools = list(messages), list(tools)
        self.policy = Policy(ModelSettings(name="scripted", **settings), chat, self, trained)
        self._conversation = self.policy.conversation()

    async def sample(self, request):
        self.request = request
        tokens = self._next[: request.max_tokens]
        return Completion(tokens, [-1.0] * len(tokens), len(tokens) < len(self._next), 0)

    def says(self, *pieces, then=(), **request):
        self._next = ids(*pieces)
        reply = asyncio.run(self._conversation.reply(Request(list(self.messages), self.tools, **request)))
        self.messages += [as_assistant(reply.message, len(self.messages)), *then]
        return reply

    def answer_calls(self, *results):
        for call, result in zip(self.messages[-1]["tool_calls"], results, strict=True):
            self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def extends(later, earlier):
    whole = [*earlier.trace.prompt, *earlier.trace.completion]
    return list(later.trace.prompt[: len(whole)]) == whole
