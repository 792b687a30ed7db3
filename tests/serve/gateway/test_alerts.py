"""Prometheus' own tool judges the gateway's metrics, and the alert rules on series that the gateway gave."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import servers, tiny

pytestmark = pytest.mark.slow
RULES = Path(__file__).parents[3] / "docs" / "alerts.yml"


def promtool(*arguments, **options):
    command = [servers.program("promtool", servers.TOOLS), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_rule_fires_on_its_trouble_and_none_on_a_healthy_fleet(gateway, tmp_path):
    gateway.add()
    gateway.http.post("/v1/systemone", json=tiny.REQUESTS[0]).raise_for_status()
    promtool("check", "metrics", input=(text := gateway.http.get("/metrics").text))
    promtool("check", "rules", RULES)
    healthy = dict(line.rsplit(" ", 1) for line in text.splitlines() if line.startswith("seatrial_"))

    def series(*words):
        [found] = [name for name in healthy if all(word in name for word in words)]
        return found

    answered = series("requests_total")
    troubles = {
        None: {},
        "SeatrialNameIsDown": {series("seatrial_live"): "0x130"},
        "SeatrialRequestsFail": {answered.replace('"200"', '"503"'): "0+5x130"},
        "SeatrialIsOverloaded": {answered.replace('"200"', '"429"'): "0+5x130"},
        "SeatrialSubmissionIsFlagged": {series("seatrial_flagged"): "1x130"},
        "SeatrialSubmissionWasDeactivated": {series('"deployed"'): "1x124 0x5", series('"inactive"'): "0x124 1x5"},
        "SeatrialPipelineIsStuck": {series('"pending"'): "1x130"},
    }
    assert troubles.keys() - {None} == {
        rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    }
    tests = []
    for alert, changes in troubles.items():
        values = {name: f"{value}x130" for name, value in healthy.items()} | {answered: "0+100x130"} | changes
        expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        firing = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "128m",
            "exp_samples": expected,
        }
        inputs = [{"series": name, "values": found} for name, found in values.items()]
        tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]})
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    promtool("test", "rules", tmp_path / "test.yml")
