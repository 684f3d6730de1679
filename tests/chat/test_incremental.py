"""A turn renders and tokenises only what is new, and gives what doing it all again would."""

import asyncio
import random
import string
import threading
from contextlib import suppress

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.chats import (
    END,
    TOOLS,
    Dialogue,
    chat_for,
    ids,
    rendered,
    template_folder,
    text,
    tokenizer,
)
from treegym.config.schema import ModelSettings
from treegym.errors import UserError
from treegym.models.base import ContextOverflow, Request
from treegym.models.trace import TokenPath
from treegym_sdk.messages import as_assistant, assistant, system, tool_call, user
from treegym_trainer.chat.prompts import PromptCache, Prompts
from treegym_trainer.chat.rendering import Renderer
from treegym_trainer.chat.template import Chat
from treegym_trainer.sampling.base import Completion
from treegym_trainer.sampling.policy import Policy

COMMON = ["smollm2", "qwen3", "qwen3_5_think", "glm4moe", "llama3_1", "gptoss", "gemma3", "deepseekv3"]
ODD_TEXTS = ["", " ", "Go on.", "Go on.", f"x{END}", "<tool_response>r</tool_response>", "a</think>b", "né\n"]


def conversation(rng, turns, odd=0.15):
    """Tools, and the messages at each turn: tool loops, reasoning, odd texts and a few rewritten pasts."""

    def words():
        return rng.choice(ODD_TEXTS) if rng.random() < odd else f"words {rng.random():.4f}"

    tools, calling, thinking = rng.choice([[], TOOLS, TOOLS]), rng.choice([0.3, 0.9]), rng.choice([0, 0.5, 1])
    messages = [system("Be brief.")] * rng.randrange(2) + [user(words())]
    for turn in range(turns):
        yield tools, list(messages)
        reply = assistant(words())
        if tools and rng.random() < calling:
            calls = [tool_call("run", code=words())["tool_calls"][0] for _ in range(rng.choice([1, 1, 1, 2]))]
            reply = assistant(rng.choice(["", words()])) | {"tool_calls": calls}
        reply = as_assistant(reply | {"reasoning_content": words() * (rng.random() < thinking)}, turn)
        results = [
            {"role": "tool", "tool_call_id": c["id"], "content": words()} for c in reply.get("tool_calls", ())
        ]
        messages += [reply, *(results or [user(words())])]
        if rng.random() < odd / 3:
            messages.append(rng.choice([user, system])(words()))
        if rng.random() < odd / 5:
            rng.choice(messages)["content"] = words()


class Trusting(Renderer):
    """Without the checks against the full rendering that a run makes after the first probe."""

    def _is_familiar(self, last, grown):
        return True


def compare_with_full_rendering(name, conversations, turns):
    chat = chat_for(name)
    cache, windows = PromptCache(chat), 0
    cache.renderer = Trusting(chat)
    for seed in range(conversations):
        prompts = Prompts(cache)
        with suppress(UserError):  # a few templates refuse parallel calls
            for tools, messages in conversation(random.Random(seed), turns):
                whole = rendered(chat, messages, tools)
                prompt = prompts.build(messages, tools)
                assert prompt.rendering.text == whole
                windows += bool(prompt.rendering.start)
            assert list(prompt.ids) == chat.codec.encode(whole)
    return cache.renderer.incremental and windows


@pytest.mark.parametrize("name", COMMON)
def test_windows_give_the_full_rendering_and_its_ids(name):
    assert compare_with_full_rendering(name, conversations=8, turns=20) > 20


@pytest.mark.slow
def test_every_template_that_trl_carries_is_rendered_exactly():
    names = [path.stem for path in sorted(template_folder().glob("*.jinja")) if "training" not in path.stem]
    incremental = 0
    for name in names:
        with suppress(UserError):  # templates for images take no plain text
            incremental += bool(compare_with_full_rendering(name, conversations=4, turns=16))
    assert incremental > 0.8 * len(names)


def looping(body, before=""):
    return f"{before}{{% for m in messages %}}{body}<|im_end|>{{% endfor %}}>"


@pytest.mark.parametrize(
    "source",
    [
        looping("{{ loop.index }}. {{ m.content }}"),
        looping("{{ m.content if loop.revindex <= 30 else '...' }}"),
        looping("{{ m.content }}{{ '!' if loop.index == 37 }}"),
        looping("{{ m.content }}", "{{ messages | length // 16 }}"),
        looping("{{ m.content }}{{ '(again)' if m in messages[:loop.index0] }}"),
    ],
)
def test_a_template_that_looks_far_back_is_rendered_in_full(source):
    chat = chat_for(source)
    renderer = Renderer(chat)
    for _ in range(2):
        last, messages = None, [user("Hi")]
        for turn in range(24):
            last = renderer.render(last, messages, [])
            assert last.text == rendered(chat, messages, [])
            messages = [*messages, assistant(f"A{turn}"), user(f"Q{turn % 7}")]
    assert not renderer.incremental


def ids_from_the_longest_standing_turn(chat, turns, whole):
    """The plain way: search all earlier turns, each as (prompt and reply as text, their ids)."""
    known, start = max(
        ((t, i) for t, i in reversed(turns) if whole.startswith(t)), key=lambda turn: len(turn[0])
    )
    return start + chat.codec.encode(whole[len(known) :], continues=bool(known))


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3_1"])
def test_sampled_ids_stay_wherever_their_turn_stands(name):
    chat, rng = chat_for(name), random.Random(0)
    dialogue, turns = Dialogue(chat, user("Hi")), [("", [])]
    for turn in range(40):
        whole = rendered(chat, dialogue.messages, [])
        pieces = ["<think>\nhm\n</think>\n\n"] * (rng.random() < 0.3) + ["he", "llo", f" {turn}"]
        reply = dialogue.says(*pieces, END, then=[user(f"Turn {turn}")])
        assert reply.trace.prompt == ids_from_the_longest_standing_turn(chat, turns, whole)
        turns.append((whole + "".join(pieces), [*reply.trace.prompt, *ids(*pieces)]))
        if rng.random() < 0.2:
            del dialogue.messages[rng.randrange(1, len(dialogue.messages) + 1, 2) :]


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
@pytest.mark.parametrize("calling", [0, 0.8])
def test_four_times_the_turns_render_and_tokenise_about_four_times_the_text(name, calling, monkeypatch):
    chat, read = chat_for(name, context_length=10**6), []
    policy = Dialogue(chat).policy
    for owner, method in ((chat.codec, "tokenise"), (tokenizer(), "apply_chat_template")):
        real = getattr(owner, method)
        monkeypatch.setattr(
            owner,
            method,
            lambda given, real=real, **rest: read.append(len(str(given))) or real(given, **rest),
        )

    def characters(turns):
        read.clear()
        prompts, messages = Prompts(policy.prompts), [user("Hi")]
        for turn in range(turns):
            calls = turn % 5 < 5 * calling
            said = '<tool_call>\n{"name": "run", "arguments": {}}\n</tool_call>' if calls else "Hello"
            prompt = prompts.build(messages, TOOLS)
            reply = as_assistant(
                prompts.add_reply(prompt, ids("<think>\nhm\n</think>\n\n", said, END), []), turn
            )
            answer = {"role": "tool", "tool_call_id": f"call_{turn}_0"} if calls else {"role": "user"}
            messages += [reply, answer | {"content": f"{len(read)} " * 40}]
        return sum(read)

    characters(80)  # the first episode of a run is checked at every length
    assert characters(80) < 6 * characters(20)


def test_rollouts_share_what_they_have_in_common():
    policy = Dialogue(chat_for("qwen3")).policy
    first, second, other = (
        Prompts(policy.prompts).build([system("A long enough system prompt."), user(task)], []).ids
        for task in ("The first task, at some length", "The first task, at some length", "Another")
    )
    assert first is second
    while first.parent or other.parent:
        first, other = first.parent or first, other.parent or other
    assert first is other and "system prompt" in text(first)


def test_a_path_is_written_and_compared_however_it_is_cut():
    cut = TokenPath([3, 40], TokenPath([], TokenPath([1, 2], TokenPath([]))))
    assert b"".join(cut.json_parts()) == b"1,2,3,40"
    assert cut == TokenPath([1, 2, 3, 40]) != TokenPath([1, 2, 3, 41]) and cut == [1, 2, 3, 40]


def test_a_huge_observation_is_refused_off_the_loop_and_mostly_unread(monkeypatch):
    dialogue, seen = Dialogue(chat_for("smollm2"), user("Hi")), []
    dialogue.says("Hello", END, then=[user("some words " * 3_000_000)])
    codec = dialogue.policy.chat.codec
    real = codec.tokenise
    monkeypatch.setattr(
        codec, "tokenise", lambda text: seen.append((len(text), threading.current_thread())) or real(text)
    )
    with pytest.raises(ContextOverflow, match="4096"):
        dialogue.says()
    assert 0 < sum(size for size, _ in seen) < 100_000
    assert threading.main_thread() not in [thread for _, thread in seen]


def test_a_long_text_that_fits_is_not_refused():
    chat = chat_for("smollm2")
    messages = [user("-" * 50_000)]
    assert Dialogue(chat, *messages).says(END).trace.prompt == ids(rendered(chat, messages, []))


def test_a_long_prompt_reaches_the_sampler_with_its_neighbours_and_in_order():
    batches = [[]]

    class Noting:
        async def sample(self, request):
            if not batches[-1]:
                asyncio.get_running_loop().call_soon(batches.append, [])
            batches[-1].append(request.seed)
            return Completion(ids(END), [0.0], False, 0)

    async def ask():
        policy = Policy(ModelSettings(name="scripted"), chat_for("smollm2", 10**6), Noting())
        texts = ["short", "long text " * 10_000, "short too"]
        await asyncio.gather(
            *(policy.conversation().reply(Request([user(t)], seed=n)) for n, t in enumerate(texts))
        )

    asyncio.run(ask())
    assert batches[0] == [0, 1, 2]


def test_a_tokenizer_that_marks_the_start_of_a_text_gives_the_same_ids_in_pieces():
    """As SentencePiece models do: a space goes before the first word, and decoding drops it."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    special = ["<|im_start|>", END, AddedToken("<|left|>", lstrip=True, special=True)]
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=list(string.printable), show_progress=False
    )
    core.train_from_iterator(["user assistant words hello hello there"], trainer)
    core.enable_truncation(5)
    source = (
        looping("<|im_start|>{{ m.role }}> {{ m.content }} <|left|>x", "Go ")[:-1] + "<|im_start|>assistant>"
    )
    marking = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, chat_template=source)
    chat = Chat(marking, 4096)
    prompts, messages = Prompts(PromptCache(chat)), [user("some words, more than one piece of them")]
    for _ in range(6):
        prompt = prompts.build(messages, [])
        assert prompt.ids == marking.encode(rendered(chat, messages, [])) and prompt.ids.parent is not None
        said = [*chat.codec.encode(" hello there", continues=True), marking.eos_token_id]
        messages += [prompts.add_reply(prompt, said, []), messages[0]]
        assert messages[-2] == assistant("hello there")
