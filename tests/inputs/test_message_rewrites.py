"""Every message reaches the prompt or is rejected, with templates shaped like published ones."""

import pytest

from pagetide.errors import InvalidRequestError
from pagetide.inputs.chat_template import ChatTemplate
from tests.support.chat_specs import HERMES, LLAMA

pytestmark = pytest.mark.unit


def build_loop(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def build_role_filter(condition):
    return build_loop("{% if " + condition + " %}" + TURN + "{% endif %}")


TURN = "[{{ m.role }}:{{ m.content }}]"
ANY_ROLE = build_loop(TURN)
KNOWN_ROLES = build_role_filter("m.role in ['system', 'user', 'assistant', 'tool']")
NO_TOOL_ROLE = build_role_filter("m.role in ['system', 'user', 'assistant']")
NO_SYSTEM_ROLE = build_role_filter("m.role != 'system'")
FIRST_SYSTEM_ONLY = build_role_filter("loop.first or m.role != 'system'")
NATIVE_DEVELOPER = build_role_filter("m.role in ['developer', 'system', 'user']")
NON_FIRST_SYSTEM_RAISES = build_loop(
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('Not first') }}{% endif %}" + TURN
)
CALLS_OR_TEXT = build_loop(
    "{% if m.tool_calls %}[call:{{ m.tool_calls[0].function.arguments }}]{% else %}" + TURN + "{% endif %}"
)
ELSE_IS_ASSISTANT = build_loop("{{ 'Q' if m.role == 'user' else 'A' }}{{ m.content }}")
STRIPS_REASONING = build_loop("{{ m.content.split('</think>')[-1] | upper }}")

SYSTEM, DEVELOPER, USER, ASSISTANT, TOOL, FUNCTION, CRITIC = (
    {"role": role, "content": role[0]}
    for role in ("system", "developer", "user", "assistant", "tool", "function", "critic")
)
CALL = {"name": "f", "arguments": '{"a": 1}'}
CALLER = {"role": "assistant", "tool_calls": [{"id": "1", "function": CALL}]}
INLINE_CALL = '[assistant:{"name": "f", "parameters": {"a": 1}}]'


@pytest.mark.parametrize(
    "source, messages, expected",
    [
        (KNOWN_ROLES, [DEVELOPER, USER], "[system:d][user:u]"),
        (KNOWN_ROLES, [SYSTEM, USER, DEVELOPER], "[system:s][user:u][system:d]"),
        (ANY_ROLE, [DEVELOPER, CRITIC], "[system:d][critic:c]"),
        (NATIVE_DEVELOPER, [SYSTEM, DEVELOPER, USER], "[system:s][developer:d][user:u]"),
        (FIRST_SYSTEM_ONLY, [SYSTEM, USER, DEVELOPER], "[system:s\n\nd][user:u]"),
        (NON_FIRST_SYSTEM_RAISES, [SYSTEM, DEVELOPER, USER], "[system:s\n\nd][user:u]"),
        (NO_SYSTEM_ROLE, [SYSTEM, USER], "[user:s\n\nu]"),
        (KNOWN_ROLES, [USER, FUNCTION], "[user:u][tool:f]"),
        (KNOWN_ROLES, [CALLER, TOOL], f"{INLINE_CALL}[tool:t]"),
        (KNOWN_ROLES, [{"role": "assistant", "function_call": CALL}], INLINE_CALL),
        (NO_TOOL_ROLE, [CALLER, TOOL], f"{INLINE_CALL}[user:<tool_response>\nt\n</tool_response>]"),
        (CALLS_OR_TEXT, [CALLER | ASSISTANT], "[assistant:a][call:{'a': 1}]"),
        (CALLS_OR_TEXT, [CALLER | {"content": "\n"}], "[call:{'a': 1}]"),
        (KNOWN_ROLES, [{"role": "assistant", "refusal": "No"}], "[assistant:No]"),
        (STRIPS_REASONING, [{"role": "assistant", "content": "<think>a</think>b"}], "B"),
    ],
)
def test_render_keeps_every_message(source, messages, expected):
    assert ChatTemplate(source, {}).render_messages(messages) == expected


@pytest.mark.parametrize(
    "source, messages, pattern",
    [
        (KNOWN_ROLES, [USER, CRITIC], r"messages\[1\] \(role 'critic'\)"),
        (ELSE_IS_ASSISTANT, [USER, CRITIC], r"messages\[1\] \(role 'critic'\)"),
        (NO_SYSTEM_ROLE, [SYSTEM], r"messages\[0\] \(role 'system'\)"),
        ("{{ messages[-1].content }}", [USER, ASSISTANT, USER], r"messages\[0\] \(role 'user'\)"),
        (build_loop("{% for part in m.content %}{{ part.text }}{% endfor %}"), [USER], r"messages\[0\]"),
    ],
)
def test_render_rejects_a_message_that_would_be_dropped(source, messages, pattern):
    with pytest.raises(InvalidRequestError, match=pattern):
        ChatTemplate(source, {}).render_messages(messages)


def test_verified_probe_is_not_reused_for_other_variables():
    template = ChatTemplate(build_role_filter("loop.last or not hide_history"), {})
    assert template.render_messages([USER, ASSISTANT]) == "[user:u][assistant:a]"
    with pytest.raises(InvalidRequestError, match="would drop"):
        template.render_messages([USER, ASSISTANT], variables={"hide_history": True})


def test_continued_message_stays_last():
    template = ChatTemplate(FIRST_SYSTEM_ONLY, {})
    flags = {"add_generation_prompt": False, "continue_final_message": True}
    assert template.render_messages([USER, SYSTEM, ASSISTANT], **flags) == "[system:s][user:u][assistant:a"
    with pytest.raises(InvalidRequestError, match="tool_calls"):
        template.render_messages([USER, CALLER], **flags)


@pytest.mark.parametrize(
    "tool_parser, call, separator",
    [
        (HERMES, '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>', "\n"),
        (LLAMA, '{"name": "f", "parameters": {"a": 1}}', "; "),
    ],
)
def test_dropped_calls_are_rendered_by_the_tool_parser(tool_parser, call, separator):
    message = CALLER | {"tool_calls": CALLER["tool_calls"] * 2}
    prompt = ChatTemplate(KNOWN_ROLES, {}).render_messages([message], tool_parser=tool_parser)
    assert prompt == f"[assistant:{call}{separator}{call}]"
