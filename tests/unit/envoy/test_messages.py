import psutil
import pytest

from extproc.domain.values import Usage
from extproc.envoy import messages
from extproc.exchange.headers import DESTINATION


@pytest.mark.parametrize(
    "build",
    [
        lambda text: messages.steer("body", {DESTINATION: text}, ()),
        lambda text: messages.usage_metadata(Usage(3, 4), text, "tenant"),
    ],
    ids=["pick", "usage"],
)
def test_replies_leave_none_of_their_text_in_memory(build):
    text = "x" * 20_000
    before = psutil.Process().memory_info().rss
    for _ in range(3000):
        assert len(build(text)) > len(text)
    assert psutil.Process().memory_info().rss - before < 20e6
