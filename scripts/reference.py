"""The manual's reference of the public Python names, from their docstrings.

python -m scripts.reference
"""

import inspect
from collections.abc import Iterator
from pathlib import Path

import image_transformer as it
from image_transformer import plots
from image_transformer.workflows.results import Results

PAGE = Path(__file__).parent.parent / "docs/reference.md"
HEAD = """# Python reference

The names in `import image_transformer as it`, made from their docstrings by `python -m scripts.reference`.
[Usage](usage.md#python) shows them at work."""
GROUPS = {
    "Opening and training": "load read_config train dry_run export join_hosts UserError",
    "Runs and cascades": "Run Cascade",
    "Images and scores": "read_images examples evaluate compare quality nearest_training_images check",
    "Sweeps": "sweep sweep_results evaluate_winner",
    "Configs": "Config CascadeConfig",
    "Parts of your own": "Order Embedding Embedded AttentionPattern Distribution Conditioner LossTerm Optimizer",
}
MEMBERS = {
    it.Run: "bits log_probs order classes label_names sample complete upscale attention features resized metrics",
    Results: "table plot records",
}


def entry(name: str, thing: object, level: int) -> Iterator[str]:
    arguments = ""
    if inspect.isfunction(thing):
        parameters = (own for own in inspect.signature(thing).parameters.values() if own.name != "self")
        arguments = f"({', '.join(map(as_typed, parameters))})"
    yield f"{'#' * level} `{name}{arguments}`\n\n{inspect.getdoc(thing)}"
    for member in MEMBERS.get(thing, "").split():
        yield from entry(f"{thing.__name__.lower()}.{member}", getattr(thing, member), level + 1)


def as_typed(parameter: inspect.Parameter) -> str:
    if inspect.isclass(parameter.default) and parameter.default is not parameter.empty:
        return f"{parameter.name}={parameter.default.__name__}"
    return str(parameter.replace(annotation=parameter.empty))


def page() -> str:
    parts = [HEAD]
    for title, names in GROUPS.items():
        parts.append(f"## {title}")
        for name in names.split():
            parts += entry(f"it.{name}", getattr(it, name), 3)
        if title == "Sweeps":
            parts += entry("Results", Results, 3)
    parts.append("## Plots\n\nThese are in `image_transformer.plots`.")
    drawing = (name for name in plots.__all__ if name.startswith(("plot", "animate")))
    return "\n\n".join(parts + [text for name in drawing for text in entry(name, getattr(plots, name), 3)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
