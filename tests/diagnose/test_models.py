"""Two layers of each real architecture. `make test-models` runs these."""

import sys

import pytest
from conftest import ROOT

sys.path.append(str(ROOT / "benchmarks"))
from models import measure, names_the_line

pytestmark = pytest.mark.models

NAMES = ["gpt2", "generate", "distilbert", "t5", "vit", "whisper", "resnet", "lstm", "training"]
# PyTorch's own, each confirmed without reprokit: docs/models.md has them.
KNOWN = {"gpt2": ".stride(", "generate": ".stride(", "lstm": "aten."}


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("needs_cuda")
    return request.param


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_no_false_alarm(name, device, precision):
    report = measure(f"{name}:{device}:{precision}:tiny")
    messages = [finding["message"] for finding in report["findings"]]
    assert report["error"] is None and report["graphs"]
    assert [message for message in messages if name not in KNOWN or KNOWN[name] not in message] == []


@pytest.mark.parametrize("name", NAMES)
def test_one_percent_in_one_layer_is_traced_to_its_line(name, device):
    report = measure(f"{name}:{device}:float32:tiny:1.01")
    assert report["verified"] and report["after"]["ops"] <= 3 and names_the_line(report)
