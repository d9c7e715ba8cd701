"""Tiny checkpoints whose templates and vocabularies have the tags for thinking and for tool calls."""

from tokenizers import AddedToken

from .checkpoints import EOS, byte_tokenizer, random_model

THINK, UNTHINK = 258, 259

# How each form's template would write a call.
CALLS = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
    "qwen_xml": "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
    "llama3": '{"name": "f", "parameters": {}}',
    None: "",
}


class Wish:
    """Makes the model say these tokens wherever a grammar lets it, and end where it can."""

    def __init__(self, tokens=()):
        self.tokens = tokens

    def start(self, prompt):
        return 0

    def apply(self, states, logits):
        logits[:, EOS] += 50 * bool(self.tokens)
        for row, position in enumerate(states):
            logits[row, list(self.tokens[position : position + 1])] += 100

    def advance(self, position, token):
        return position + 1


def chat_tokenizer(form="hermes", *, special=False, call_tokens=True):
    """`thinking`, among the template's variables, has it open the tag (true) or close it too (false)."""
    tokenizer = byte_tokenizer()
    tags = [
        "<think>",
        "</think>",
        "<|python_tag|>",
        *(["<tool_call>", "</tool_call>"] if call_tokens else []),
    ]
    tokenizer.add_tokens([AddedToken(tag, special=special, normalized=False) for tag in tags], special)
    listed = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    thinking = (
        "{% if thinking is defined %}{{ '<think>\\n' }}{% if not thinking %}{{ '</think>\\n\\n' }}{% endif %}"
        "{% endif %}"
    )
    tokenizer.chat_template = listed + tokenizer.chat_template + thinking + "{# " + CALLS[form] + " #}"
    return tokenizer


def chat_checkpoint(folder, *arguments, **options):
    random_model().save_pretrained(folder)
    chat_tokenizer(*arguments, **options).save_pretrained(folder)
    return folder
