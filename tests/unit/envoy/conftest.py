import pytest


@pytest.fixture(params=["grpcio", pytest.param("nghttp2", marks=pytest.mark.slow)])
def transport(request, monkeypatch):
    """Runs a test's simulated Envoys over each transport's calls."""
    monkeypatch.setenv("TEST_GRPC_TRANSPORT", request.param)
