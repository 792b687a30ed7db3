import ast
from pathlib import Path
from pkgutil import resolve_name

import pytest

from conf.kinds import kinds
from load_tests.traffic.base import traffic_of
from modeling.kinds.base import Kind
from seatrial.__main__ import PACKAGES, ROOT
from train.evaluation.base import Evaluator


@pytest.mark.parametrize("name", kinds())
def test_every_part_of_a_kind_is_there_and_they_agree_on_its_route(name):
    entry = kinds()[name]
    assert issubclass(resolve_name(entry.model), Kind)
    assert issubclass(resolve_name(entry.evaluator), Evaluator)
    if entry.traffic:
        route = traffic_of(name).route
        assert route in [resolve_name(request).route for request in entry.requests]
        assert f'route = "{route.removeprefix("/v1/")}"' in entry.form.read_text()


def names_compared_in(path: Path):
    comparisons = [
        node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Compare | ast.MatchValue)
    ]
    return {part.value for node in comparisons for part in ast.walk(node) if isinstance(part, ast.Constant)}


def test_no_source_file_branches_on_the_name_of_a_kind():
    files = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    assert len(files) > 100
    assert [path for path in files if names_compared_in(path) & kinds().keys()] == []
