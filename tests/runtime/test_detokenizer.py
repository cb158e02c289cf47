import pytest

from autodeploy.runtime.detokenizer import Detokenizer


@pytest.mark.parametrize(
    "pieces",
    [[b"\xf0"], [b"\xb8\xad\xe4"], [b"\xff"] * 30 + [b"\xf0", b"\x9f", b"\x98", b"\x80"]],
    ids=["never_whole", "always_astride", "an_emoji_among_bad_bytes"],
)
def test_a_run_of_partial_characters_is_decoded_a_few_tokens_at_a_time(pieces):
    sizes = []

    def decode(tokens):
        sizes.append(len(tokens))
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    tokens, detokenizer = list(range(len(pieces))) * 200, Detokenizer(decode, [])
    text = "".join(map(detokenizer.push, tokens)) + detokenizer.held_text()
    assert max(sizes) < 100 and text == decode(tokens)
