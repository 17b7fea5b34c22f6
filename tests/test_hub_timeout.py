import socket

import httpcore2
from huggingface_hub import constants

from megarl.platform.hub_timeout import cap_hub_timeout


def test_the_hubs_client_can_connect_with_a_timeout_of_years(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    cap_hub_timeout()
    with socket.create_server(("127.0.0.1", 0)) as server:
        stream = httpcore2.SyncBackend().connect_tcp(*server.getsockname(), constants.HF_HUB_ETAG_TIMEOUT)
        assert stream.get_extra_info("server_addr") == server.getsockname()
        stream.close()
