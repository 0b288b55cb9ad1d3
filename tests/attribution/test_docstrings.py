"""The `Args` sections that the public explainers inherit and merge."""

import inspect
import re

import pytest

import fitlight


@pytest.mark.parametrize("explainer_class", [fitlight.Why, *fitlight.METHODS.values()])
def test_args_section_follows_signature_order(explainer_class):
    section = inspect.getdoc(explainer_class).partition("Args:")[2]
    documented_names = re.findall(r"^    (\w+): ", section, re.MULTILINE)
    assert documented_names == list(inspect.signature(explainer_class).parameters)
