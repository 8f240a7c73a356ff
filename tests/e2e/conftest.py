import pytest


@pytest.fixture(scope="module", params=["grpcio", "grpcio-public", "nghttp2"])
def transport(request):
    """Runs a module's sidecars on each transport, and on grpcio once more with only its public API.

    A module's fixture that starts a sidecar must take this one, so that it starts again for each.
    """
    name, _, api = request.param.partition("-")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_GRPC_TRANSPORT", name)
        patch.setenv("EXTPROC_PLAIN_GRPC", "1" if api else "")
        yield name
