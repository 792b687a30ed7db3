"""Chat templates that write calls and thoughts in the ways of several families of models."""

from tests.support import tiny

OFFER = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
OPENING = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"


def template(calls, before_content="", opening=OPENING):
    turn = "<|start|>{{ m.role }}\n" + before_content + "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}"
    return OFFER + "{% for m in messages %}" + turn + "<|end|>\n{% endfor %}" + opening


TAGS = (
    "{% for c in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}<tool_call>\n"
    "{{ c.function | tojson }}\n</tool_call>{% endfor %}"
)
MARKUP = (  # as in Qwen3.5
    "{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>"
    "{% for key, value in c.function.arguments.items() %}<parameter={{ key }}>{{ value }}</parameter>{% endfor %}"
    "</function></tool_call>{% endfor %}"
)
THOUGHTS = "{% if m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
THINKING = (
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' if reasoning_effort == 'high' }}"
    "{% endif %}"
)
TEMPLATES = {
    "none": tiny.TEMPLATE,
    "tags": template(TAGS),  # as in Qwen2.5
    "thinking": template(TAGS, THOUGHTS, THINKING),  # as in Qwen3
    "list": template(  # as in Mistral 7B
        "[CALLS][{% for c in m.tool_calls %}{{ (c.function | tojson)[:-1] }}"
        ', "id": "{{ c.id }}"}{{ ", " if not loop.last }}{% endfor %}]'
    ),
    "named": template(  # as in later models of Mistral's
        "{% for c in m.tool_calls %}[CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    ),
    "bare": template(  # as in Llama 3.1
        "{{ raise_exception('one call') if m.tool_calls[1:] }}{% set f = m.tool_calls[0].function %}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    ),
    "markup": template(MARKUP),
}
# transformers has a response template for Qwen3.5, which looks for this start of a turn.
TEMPLATES["qwen"] = template(MARKUP, THOUGHTS, THINKING).replace("<|start|>", "<|im_start|>")
MARKUP_PARSER = {
    "start_anchor": "<|start|>assistant\n",
    "fields": {
        "content": {"close": "<|end|>"},
        "tool_calls": {
            "open_pattern": r"<tool_call><function=(?P<name>\w+)>",
            "close": "</function></tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>(?P<value>.*?)</parameter>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


def save(folder, name, marks_are_tokens=False):
    """A model of random weights with that template."""
    tiny.save(folder, "qwen3_5_text" if name == "qwen" else "llama", tie_word_embeddings=False)
    (tokenizer := tiny.tokenizer()).chat_template = TEMPLATES[name]
    if marks_are_tokens:
        tokenizer.add_tokens(
            ["<tool_call>", "</tool_call>", *(["<think>", "</think>"] if "<think>" in TEMPLATES[name] else [])]
        )
        tokenizer.add_tokens(["[CALLS]", "[ARGS]"], special_tokens=True)
    if name == "markup":
        tokenizer.response_template = MARKUP_PARSER
    tokenizer.save_pretrained(folder)
    return folder
