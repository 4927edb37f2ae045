"""Fine-tuning plug-ins on as many classes as before, under other names."""

import logging
from pathlib import Path

import pytest
import torch
from torch import nn

from sgg import plugins
from sgg.checkpoints.file import Checkpoint
from sgg.checkpoints.finetune import trained_tensors, with_new_names
from sgg.checkpoints.state_dict import load_tensors, match_tensors
from sgg.config.build.model import build_model
from sgg.structures.vocabulary import Vocabulary
from tests import tiny

OLD = Vocabulary(("cat", "dog"), ("has", "on", "under"))
NEW = Vocabulary(("dog", "hat"), ("on", "under", "wears"))


class Layers(plugins.RelationHead):
    features = plugins.Feature.APPEARANCE

    def __init__(self, setup, options):
        super().__init__(setup, options)
        vocabulary = setup.vocabulary
        self.named = plugins.PerClassLinear(8, vocabulary.num_predicates, "predicates")
        self.words = plugins.WordEmbedding(vocabulary.objects, 8)
        self.plain = nn.Linear(8, vocabulary.num_predicates, bias=False)
        self.hard_coded = nn.Linear(8, 4, bias=False)
        self.joined = nn.Linear(8 + vocabulary.num_classes, 8, bias=False)
        self.hidden = nn.Linear(8, 8, bias=False)

    encode = forward = None


class Classifying(plugins.Detector):
    channels, strides = 8, (8,)

    def __init__(self, setup, options):
        super().__init__(setup, options)
        self.conv = nn.Conv2d(3, 8, 8, bias=False)  # 3 is also the number of classes
        self.plain = nn.Linear(8, setup.vocabulary.num_classes, bias=False)


@pytest.fixture
def tuned(monkeypatch, caplog):
    """Gives the tensors of a model of OLD, and of one of `new` that started from it."""
    monkeypatch.setitem(plugins.HEADS._entries, "Layers", Layers)
    monkeypatch.setitem(plugins.DETECTORS._entries, "Classifying", Classifying)
    caplog.set_level(logging.INFO, "sgg")
    chosen = {f"{tiny.HEAD}.PREDICTOR": "Layers", "MODEL.DETECTOR.NAME": "Classifying"}

    def tune(new):
        first, second = (build_model(tiny.config("predcls", chosen), v) for v in (OLD, new))
        matched = match_tensors(second, Checkpoint(Path("old.pth"), first.state_dict(), {}, OLD))
        load_tensors(second, trained_tensors(second, with_new_names(second, matched, OLD)))
        return first.state_dict(), second.state_dict()

    return tune


def copied(old, new):
    plugged = (name for name in old if name.startswith(("head.", "detector.")))
    return {name.rpartition(".")[0] for name in plugged if torch.equal(old[name], new[name])}


def test_declared_rows_follow_their_names_and_the_others_start_fresh(tuned, caplog):
    old, new = tuned(NEW)
    assert torch.equal(new["head.named.weight"][:3], old["head.named.weight"][[0, 2, 3]])
    assert torch.equal(new["head.words.weight"][0], old["head.words.weight"][1])
    assert copied(old, new) == {"head.hidden", "detector.conv"}
    assert "not copied: head.hard_coded.weight, head.plain.weight." in caplog.text
    assert "not copied: detector.plain.weight, head.joined.weight." in caplog.text
    assert "start fresh: head.hard_coded, head.joined, head.plain." in caplog.text


def test_a_list_that_is_the_same_keeps_its_tensors(tuned):
    kept = copied(*tuned(Vocabulary(NEW.objects, OLD.predicates)))
    assert {"head.plain", "head.hard_coded"} <= kept and "head.joined" not in kept
