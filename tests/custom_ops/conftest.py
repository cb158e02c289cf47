import pytest

from autodeploy.custom_ops.backends import long_prompts


@pytest.fixture
def short_is_long(monkeypatch):
    """Count 100 tokens as a long prompt. Collects the padded length of each that SDPA is given."""
    lengths, attend = [], long_prompts.LongPrompt.attend

    def attend_and_record(self, *arguments):
        lengths.append(len(self.slots))
        return attend(self, *arguments)

    monkeypatch.setattr(long_prompts, "SHORTEST", 100)
    monkeypatch.setattr(long_prompts, "PADDING", 32)
    monkeypatch.setattr(long_prompts.LongPrompt, "attend", attend_and_record)
    return lengths
