import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from fedsim import InputError
from fedsim.models.hub import from_pretrained

SIZE = 1000


@pytest.fixture
def hub(request, monkeypatch):
    """The address of a hub on loopback that announces a file, and answers the download with the parameter."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"ETag": '"a"', "X-Repo-Commit": "0" * 40, "Content-Length": SIZE}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.wfile.write(request.param)

        def log_message(self, *_):
            pass

    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with HTTPServer(("127.0.0.1", 0), Handler) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        yield f"http://127.0.0.1:{server.server_port}"


@pytest.mark.parametrize(
    "hub",
    [
        b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % SIZE,
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nff\r\nhalf",
        b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\nnot gzip",
        b"",
    ],
    ids=["cut short", "cut in a chunk", "garbled", "no answer"],
    indirect=True,
)
def test_a_download_that_breaks_off_is_explained(hub, tmp_path):
    def download(name):
        huggingface_hub.hf_hub_download(name, "config.json", endpoint=hub, cache_dir=tmp_path, token=False)

    with pytest.raises(InputError, match=r"(?s)Cannot load the model 'owner/absent': \w+Error.*run again"):
        from_pretrained(download, "owner/absent", ["config.json"])
