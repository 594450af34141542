"""Renders the tables of docs/models.md from the registry and the survey."""

from collections import defaultdict
from pathlib import Path

from pagetide.models.registry import MODELS, WRAPPERS

PAGE_PATH = Path(__file__).parents[2] / "docs" / "models.md"
_MARKER = "<!-- `make survey` generates the rest of this page. -->"


def update_page(page, survey):
    native = {key: entry.architectures for key, entry in MODELS.items() if entry.architectures}
    native |= {key: (entry.architecture,) for key, entry in WRAPPERS.items()}
    verified = {key: name for key, name in survey.architectures.items() if key not in native}
    types_by_reason = defaultdict(list)
    for model_type, reason in survey.rejection_reasons.items():
        if model_type not in native:
            types_by_reason[reason].append(model_type)
    lines = [
        f"## Model types in transformers {survey.transformers_version}",
        "",
        f"### Native ({len(native)})",
        "",
        "| `model_type` | Architecture | Also with `--model-impl transformers` |",
        "|---|---|---|",
        *(
            f"| `{key}` | {_format_names(names)} | {'Yes' if key in survey.architectures else 'No'} |"
            for key, names in sorted(native.items())
        ),
        "",
        f"### Through transformers ({len(verified)})",
        "",
        "| `model_type` | Architecture |",
        "|---|---|",
        *(f"| `{key}` | `{name}` |" for key, name in verified.items()),
        "",
        f"### Rejected ({sum(map(len, types_by_reason.values()))})",
        "",
        "| Reason | `model_type` |",
        "|---|---|",
        *(
            f"| {reason[0].upper()}{reason[1:]} | {_format_names(model_types)} |"
            for reason, model_types in sorted(types_by_reason.items())
        ),
    ]
    return f"{page.partition(_MARKER)[0].rstrip()}\n\n{_MARKER}\n\n" + "\n".join(lines) + "\n"


def _format_names(names):
    return ", ".join(f"`{name}`" for name in names)
