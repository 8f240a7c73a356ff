import pytest


@pytest.fixture(scope="module", params=["batched", "public"])
def grpcio_path(request):
    """Runs a module's sidecars once with grpcio's internals, and once with only its public API.

    A module's fixture that starts a sidecar must take this one, so that it starts again for each path.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXTPROC_PLAIN_GRPC", "1" if request.param == "public" else "")
        yield
