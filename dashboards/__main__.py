from pathlib import Path

from dashboards import autoscaling, serving
from dashboards.layout import render_dashboard

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "charts/pagetide/files/dashboards"


def render_files() -> dict[str, str]:
    return {
        "serving.json": render_dashboard("Serving", serving.ROWS),
        "autoscaling.json": render_dashboard("Autoscaling", autoscaling.ROWS),
    }


if __name__ == "__main__":
    for name, text in render_files().items():
        (OUTPUT_DIRECTORY / name).write_text(text)
