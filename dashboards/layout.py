"""Panel builders, and the layout and variables that both dashboards share."""

from itertools import count
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as model

Panel = stat.Panel | timeseries.Panel
Rows = dict[str, list[Panel]]

_DATA_SOURCE = styles.DataSourceRef("prometheus", "${datasource}")
_GRID_COLUMNS = 24


def build_time_series(title: str, description: str, unit: str, queries: dict[str, str]) -> timeseries.Panel:
    """`queries` maps legends to PromQL. A legend that ends in "target" or "limit" gets a dashed line."""
    legend = common.VizLegendOptions().show_legend(True).placement(styles.LegendPlacement.BOTTOM)
    dashes = model.DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]})
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .min(0)
        .height(8)
        .show_points(styles.VisibilityMode.AUTO)
        .legend(legend)
        .tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI))
    )
    for ref_id, (name, query) in zip(ascii_uppercase, queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(ref_id).expr(query).legend_format(name).range())
        if name.endswith(("target", "limit")):
            panel.override_by_query(ref_id, [dashes])
    return panel.axis_soft_max(1) if unit == "percentunit" else panel


def build_stat(title: str, description: str, unit: str, query: str, legend: str = "") -> stat.Panel:
    """The value at the end of the time range. If `legend` is set, it is shown instead."""
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .height(4)
        .color_mode(styles.BigValueColorMode.NONE)
        .text_mode(styles.BigValueTextMode.NAME if legend else styles.BigValueTextMode.VALUE)
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).legend_format(legend).instant())
    )


def _build_label_variable(label: str, selector: str = "") -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.title())
        .datasource(_DATA_SOURCE)
        .query(f"label_values(pagetide_service_desired_replicas{selector}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )


def render_dashboard(title: str, rows: Rows) -> str:
    link = dashboard.DashboardLink("Pagetide").type(model.DashboardLinkType.DASHBOARDS).tags(["pagetide"])
    builder = (
        dashboard.Dashboard(f"Pagetide / {title}")
        .uid(f"pagetide-{title.lower()}")
        .tags(["pagetide"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(link.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(_build_label_variable("namespace"))
        .with_variable(_build_label_variable("service", '{namespace="$namespace"}'))
    )
    ids = count(1)
    for heading, panels in rows.items():
        builder.with_row(dashboard.Row(heading).id(next(ids)))
        for panel in panels:
            panel.id(next(ids)).datasource(_DATA_SOURCE).span(_GRID_COLUMNS // len(panels))
            builder.with_panel(panel)
    return JSONEncoder(indent=1, sort_keys=True).encode(builder.build()) + "\n"
