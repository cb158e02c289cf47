import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import ByT5Tokenizer

from autodeploy import RequestError, SamplingParams
from autodeploy.runtime.detokenizer import Detokenizer
from autodeploy.runtime.text import Text
from tests.models import Exporter, byte_tokenizer, exported, greedy, random_prompts, tiny_model

EMOJI = "\N{GRINNING FACE}"


@pytest.fixture(scope="module")
def llm():
    with exported().deploy(tokenizer=byte_tokenizer()) as llm:
        yield llm


def say(llm, monkeypatch, text, length=None, **fields):
    """Make the model emit `text`, and return the answer, which must be the same streamed."""
    script = byte_tokenizer().encode(text, add_special_tokens=False)[:length]
    run = llm.engine.runner.run

    def scripted(batch):
        logits = run(batch)
        logits[0, script[batch[0].end - batch[0].sequence.prompt_length]] = 99
        return logits

    monkeypatch.setattr(llm.engine.runner, "run", scripted)
    params = SamplingParams(max_tokens=len(script), temperature=0, **fields)
    whole, pieces = llm.generate("x", params)[0].outputs[0], list(llm.stream("x", params))
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [p.finish_reason for p in pieces] == [None] * (len(pieces) - 1) + [whole.finish_reason]
    return whole, [piece.text for piece in pieces]


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": "bcde"}, "a", "stop"),
        ({"stop": "efX"}, "abcdef", "length"),
        ({"stop": ["ef", "bc"]}, "a", "stop"),
        ({"stop": ["abcd", "c"]}, "ab", "stop"),
        ({"stop": "x"}, "abcdef", "length"),  # the prompt does not count
        ({"stop": ["b", "f"], "min_tokens": 2}, "abcde", "stop"),
    ],
)
def test_stop_strings_across_tokens(llm, monkeypatch, fields, text, reason):
    whole, _ = say(llm, monkeypatch, "abcdef", **fields)
    assert (whole.text, whole.finish_reason) == (text, reason)


def test_an_emoji_split_over_four_tokens(llm, monkeypatch):
    assert say(llm, monkeypatch, EMOJI)[1] == ["", "", "", EMOJI]


def test_an_emoji_cut_after_two_tokens(llm, monkeypatch):
    assert say(llm, monkeypatch, EMOJI, 2)[0].text == "\N{REPLACEMENT CHARACTER}"


def test_eos_is_in_the_ids_and_not_in_the_text(llm, monkeypatch):
    whole, _ = say(llm, monkeypatch, "ab</s>cd")
    assert (whole.text, whole.token_ids[1:], whole.finish_reason) == ("ab", [2], "stop")


def test_special_tokens_can_be_kept(llm, monkeypatch):
    assert say(llm, monkeypatch, "a<s>b")[0].text == "ab"
    assert say(llm, monkeypatch, "a<s>b", skip_special_tokens=False)[0].text == "a<s>b"


def test_sentencepiece_spaces_and_bytes_survive():
    words = ["▁hi", "▁there", *(f"<0x{byte:02X}>" for byte in EMOJI.encode())]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    emoji = [2, 3, 4, 5]
    detokenizer = Detokenizer(tokenizer.decode, [0, *emoji])
    text = "".join(map(detokenizer.push, [*emoji, 1, *emoji, *emoji, 0]))
    assert text == f"{EMOJI} there{EMOJI}{EMOJI} hi"


@pytest.mark.parametrize("skips", [False, True])
def test_byte_level_tokens_read_the_same_one_by_one_as_together(skips):
    text, (tokens,) = Text(byte_tokenizer()), random_prompts(3000, vocab=262)
    tokens += byte_tokenizer().encode(f"ab{EMOJI}</s>é")
    detokenizer = text.detokenizer([1], skips)
    found = "".join(map(detokenizer.push, tokens)) + detokenizer.held_text()
    assert found == byte_tokenizer().decode(tokens, skip_special_tokens=skips)


def test_texts_among_ids_are_tokenized_in_groups_and_keep_their_places(llm, monkeypatch):
    monkeypatch.setattr("autodeploy.runtime.text.CHARACTERS_AT_ONCE", 6)
    prompts = ["ab", [7, 8], "x", "cdefgh", [9], "yz"]
    found = [result.prompt_token_ids for result in llm.generate(prompts, greedy(1))]
    assert found == [byte_tokenizer().encode(p) if isinstance(p, str) else p for p in prompts]


def test_ids_that_pad_the_vocabulary_have_no_text():
    with Exporter(tiny_model(vocab_size=512)).deploy(tokenizer=ByT5Tokenizer()) as llm:
        (result,) = llm.generate([5, 500], greedy(2, logit_bias={500: 100}, logprobs=0))
    assert (result.outputs[0].token_ids, result.outputs[0].text) == ([500, 500], "")


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(llm):
    messages = [{"role": "user", "content": "{{ 1 + 1 }}"}]
    (result,) = llm.chat(messages, greedy(1))
    assert result.prompt == "<s>user: {{ 1 + 1 }}\nassistant:"
    assert result.prompt_token_ids.count(1) == 1
    assert llm.chat_prompt(messages) == result.prompt_token_ids
    assert llm.generate("hi", greedy(1))[0].prompt_token_ids.count(1) == 1
    assert llm.generate([7, 8], greedy(1))[0].prompt_token_ids == [7, 8]
    assert len(llm.chat([messages, messages], greedy(1))) == 2


@pytest.mark.parametrize("messages", [[], "hi", ["hi"], [{"content": "hi"}], [{"role": "user"}]])
def test_a_bad_conversation_is_refused(llm, messages):
    with pytest.raises(RequestError, match="list of dicts"):
        llm.chat(messages)
