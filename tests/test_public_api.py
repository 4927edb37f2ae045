"""What users may rely on. A name can be added here, and never taken out."""

import dataclasses
import importlib
import inspect
import re

import pytest

import sgg
from sgg.cli.main import COMMANDS
from tests.manual import PUBLIC_MODULES
from tools import api_reference

EXPORTS = {
    "sgg": "SceneGraph SggError draw events_of load open_index read score search write",
    "sgg.plugins": """Contents DEBIAS_METHODS DETECTORS Debias DebiasSetup Detector DetectorSetup
        Encoding FORMATS Feature Format FrequencyBias HEADS HeadSetup METRICS Matches Metric Objects
        PAIR_CODE_WIDTH PairScores Pairs RelationHead Setup Source TrainingImage WritableFormat
        PerClassLinear WordEmbedding load_plugin pair_code set_options""",
    "sgg.testing": "check_debias check_detector check_format check_head check_metric",
}
PARAMETERS = {
    "draw": "graph path top photo",
    "load": """model device detector names detector_size rename config_file settings predicates
        verify verify_budget""",
    "read": "source images",
    "score": "truth predictions protocol",
    "search": "graphs query top",
    "write": "path graphs to",
}
GRAPH_FIELDS = """id image width height boxes labels object_scores attributes attribute_scores
    object_ids pairs predicates relation_scores ranks"""
GRAPH_METHODS = "best_first to_dict to_networkx to_text triplet_scores triplets"


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_a_public_module_exports_exactly_these_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(EXPORTS[name].split())
    assert all(hasattr(module, exported) for exported in module.__all__)


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_keep_their_names_and_order(name):
    expected = PARAMETERS[name].split()
    assert [*inspect.signature(getattr(sgg, name)).parameters][: len(expected)] == expected


def test_a_graph_keeps_its_fields_and_methods():
    assert {*GRAPH_FIELDS.split()} <= {field.name for field in dataclasses.fields(sgg.SceneGraph)}
    assert {*GRAPH_METHODS.split()} <= {*vars(sgg.SceneGraph)}


def test_the_commands():
    kept = """compare data demo draw env export fetch fit predict score search table test track
        train"""
    assert sorted(COMMANDS) == kept.split()


def test_the_api_reference_is_current():
    stored = api_reference.PAGE.read_text(encoding="utf-8")
    assert stored == api_reference.page(), "Run: python tools/api_reference.py"


def test_the_api_reference_has_every_public_name():
    page = api_reference.PAGE.read_text(encoding="utf-8")
    for name in " ".join([*EXPORTS.values(), GRAPH_FIELDS, GRAPH_METHODS]).split():
        assert re.search(rf"^(#+|-) .*[`.]{name}[` ]", page, re.MULTILINE), name
