"""Builds PromQL for the service that the dashboard's variables select."""


def select_series(name: str, **labels: str) -> str:
    # The job label excludes vLLM's own pods, whose metrics have the same names.
    labels = {"job": "pagetide", "namespace": "$namespace", "service": "$service"} | labels
    return name + "{" + ", ".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def sum_series(expression: str, by: str = "") -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def sum_rate(name: str, by: str = "", **labels: str) -> str:
    return sum_series(f"rate({select_series(name, **labels)}[$__rate_interval])", by)


def query_quantile(fraction: float, name: str, **labels: str) -> str:
    return f"histogram_quantile({fraction}, {sum_rate(f'{name}_bucket', by='le', **labels)})"


def query_quantiles(name: str, **labels: str) -> dict[str, str]:
    return {f"p{percent}": query_quantile(percent / 100, name, **labels) for percent in (50, 90, 99)}


def query_operator_gauge(name: str) -> str:
    """One of the operator's gauges. Each operator pod starts a new series, and `max` joins them."""
    return f"max({select_series(f'pagetide_service_{name}')})"
