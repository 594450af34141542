import pytest
import transformers

from pagetide.errors import InvalidRequestError, StartupError
from pagetide.inputs.chat_template import ChatTemplate, find_template

MESSAGES = [{"role": "user", "content": "Héllo <b> {{ 1 }}"}, {"role": "assistant", "content": "Well,"}]
EVERY_FEATURE = """{{ bos_token }}{{ strftime_now('%Y')[:2] }}{{ tools is none }}{{ mood }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {{ {'z': 'é<', 'a': 1} | tojson }}{{ [1] | tojson(indent=2) }}
    {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}"""


@pytest.fixture(scope="module")
def reference(model_directory):
    return transformers.AutoTokenizer.from_pretrained(model_directory)


@pytest.mark.parametrize("override", [None, EVERY_FEATURE], ids=["the model's", "every feature"])
@pytest.mark.parametrize("is_continued", [False, True])
def test_tokens_equal_transformers(model_directory, tokenizer, reference, override, is_continued):
    template = ChatTemplate(
        find_template(override, model_directory, tokenizer.config), tokenizer.special_tokens_map
    )
    flags = {"add_generation_prompt": not is_continued, "continue_final_message": is_continued}
    prompt = template.render_messages(MESSAGES, variables={"mood": "calm"}, **flags)
    expected = reference.apply_chat_template(MESSAGES, chat_template=override, mood="calm", **flags)
    assert tokenizer.encode(prompt, add_special_tokens=False) == expected["input_ids"]


def test_find_template_follows_precedence(tmp_path):
    listed = {"chat_template": [{"name": "tool_use", "template": "A"}, {"name": "default", "template": "B"}]}
    assert find_template(None, tmp_path, {}) is None
    assert find_template(None, tmp_path, listed) == "B"
    assert find_template(None, tmp_path, listed, "tool_use") == "A"
    assert find_template(None, tmp_path, {"chat_template": "F"}) == "F"
    assert find_template(None, tmp_path, {"chat_template": "F"}, "tool_use") is None
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("G")
    assert find_template(None, tmp_path, listed, "tool_use") == "G"
    (tmp_path / "chat_template.jinja").write_text("C")
    assert find_template(None, tmp_path, listed) == "C"
    (tmp_path / "windows.jinja").write_bytes(b"\xef\xbb\xbfD\r\nE")
    assert find_template(str(tmp_path / "windows.jinja"), tmp_path, listed) == "D\nE"
    with pytest.raises(StartupError, match=r"missing\.jinja"):
        find_template("missing.jinja", tmp_path, listed)


@pytest.mark.parametrize(
    "source, message",
    [("{{ raise_exception('Roles must alternate') }}", "must alternate"), ("{{ messages.pop() }}", "unsafe")],
)
def test_template_error_rejects_the_request(source, message):
    with pytest.raises(InvalidRequestError, match=message):
        ChatTemplate(source, {}).render_messages(MESSAGES)


def test_template_syntax_error_fails_at_startup():
    with pytest.raises(StartupError, match="line 2"):
        ChatTemplate("fine\n{% if %}", {})
