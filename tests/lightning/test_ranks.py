"""The errors of `synchronize_ranks`."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from fitlight.core.errors import FitlightError
from fitlight.lightning import ranks


@pytest.mark.parametrize(
    ("failing_function", "advice"), [("new_group", "set GLOO_SOCKET_IFNAME"), ("barrier", "another process")]
)
def test_error_quotes_gloo(failing_function, advice, monkeypatch):
    distributed = Mock()
    getattr(distributed, failing_function).side_effect = RuntimeError("Connection\nrefused")
    monkeypatch.setattr(ranks, "distributed", distributed)
    monkeypatch.setattr(ranks, "_group_reference", None)
    with pytest.raises(FitlightError, match=f"{advice}.*Gloo reported: Connection refused$"):
        ranks.synchronize_ranks(SimpleNamespace(world_size=2))
