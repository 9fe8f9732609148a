"""What the tests of top and metrics share."""

import json
import re
import subprocess

from .ledger import ledger_path
from .paths import ROOT

DASHBOARD = ROOT / "deploy/grafana/dashboard.json"
POD_UID = "0b1c2d3e-aaaa-bbbb-cccc-0123456789ab"
AWKWARD_NAME = 'a"b\\c\n\x1b[31m{x="y"}'
AWKWARD_SHOWN = 'a"b\\c??[31m{x="y"}'


def samples(report, name, **labels):
    """The samples of a metric in `metrics --json` that have these labels."""
    [family] = [family for family in report["metrics"] if family["name"] == name]
    return [sample for sample in family["samples"] if labels.items() <= sample["labels"].items()]


def value(report, name, **labels):
    [sample] = samples(report, name, **labels)
    return sample["value"]


def of_quota(report, name, quota="q", gpu="0"):
    return value(report, name, ledger=str(ledger_path(quota)), gpu=gpu)


def check_with_promtool(text):
    done = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    series = [line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")]
    assert series and len(series) == len(set(series)), "a series appears twice"


def steady(report):
    """A JSON report without the figures that change between any two readings."""
    if isinstance(report, dict):
        return {key: steady(value) for key, value in report.items() if key != "idle_seconds"}
    return [steady(item) for item in report] if isinstance(report, list) else report


def dashboard_queries(**chosen):
    """Each panel's title and queries, with Grafana's variables filled in. A filter is "All" unless chosen."""
    dashboard = json.loads(DASHBOARD.read_text())
    values = {variable["name"]: variable.get("allValue") for variable in dashboard["templating"]["list"]}
    values.update(__rate_interval="1m", **chosen)
    queries = []
    for panel in dashboard["panels"]:
        values["__range"] = panel.get("timeFrom")
        queries += [(panel["title"], re.sub(r"\$([a-z_]+)", lambda name: values[name[1]], target["expr"]))
                    for target in panel["targets"]]
    return queries
