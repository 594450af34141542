"""Natural-language prompts, for speculative decoding. The passages are from Python's standard library."""

import colorsys
import fnmatch
import inspect
import random
import re
import string
from pydoc_data.topics import topics

_QUESTIONS = [
    "How do I get better at running long distances?",
    "Explain why the sky is blue.",
    "Write a short story about a lighthouse keeper.",
    "What should I cook for six friends tonight?",
    "What were the causes of the First World War?",
    "Write an email asking my landlord to mend the heating.",
    "How does a vaccine work?",
    "Plan a weekend in Lisbon for me.",
    "What is the difference between a stock and a bond?",
    "Write a Python function that merges two sorted lists.",
    "I can't sleep at night. What can I try?",
    "Write a poem about autumn.",
    "How should I prepare for a job interview?",
    "What happens inside a black hole?",
    "Is it better to rent a home or to buy one?",
    "How do I teach a puppy to sit?",
]


def build_chat_prompts(count: int) -> list[str]:
    return [_QUESTIONS[index % len(_QUESTIONS)] for index in range(count)]


def build_editing_prompts() -> list[str]:
    prose = [
        f"Correct the spelling mistakes in this text, and change nothing else.\n\n{_add_typos(passage)}"
        for passage in _load_passages("truth", "assert", "naming")
    ]
    renames = (
        (colorsys.rgb_to_hsv, "maxc", "largest"),
        (fnmatch.filter, "pat", "pattern"),
        (string.capwords, "sep", "separator"),
    )
    code = [
        f"```python\n{inspect.getsource(function)}```\n\nRewrite this code with `{old}` renamed to `{new}`."
        for function, old, new in renames
    ]
    return prose + code


def build_extraction_prompts() -> list[str]:
    subjects = {"del": "names", "return": "generators", "global": "names", "lambda": "functions"}
    return [
        f"{passage}\n\nCopy out, word for word, the sentences above that are about {subject}."
        for passage, subject in zip(_load_passages(*subjects), subjects.values(), strict=True)
    ]


def _load_passages(*names: str) -> list[str]:
    """The first 150 or so words of each topic's prose."""
    passages = []
    for name in names:
        prose = [" ".join(part.split()) for part in topics[name].split("\n\n") if re.match(r"\w.*\n\w", part)]
        passages.append(" ".join(" ".join(prose).split()[:150]).rpartition(". ")[0] + ".")
    return passages


def _add_typos(text: str) -> str:
    """Swaps two letters in about one in ten long words."""
    rng = random.Random(0)
    return re.sub(
        r"\b(\w\w)(\w)(\w)(?=\w\w)", lambda m: m.expand(r"\1\3\2") if rng.random() < 0.1 else m[0], text
    )
