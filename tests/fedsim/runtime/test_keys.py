import contextlib
import ssl

import pytest

from fedsim.runtime.keys import write_tls_files


def shake_hands(folder, host):
    """In memory, as a strict client that trusts only the run's authority."""
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(folder / "server.crt", folder / "server.key")
    client = ssl.create_default_context(cafile=folder / "ca.crt")
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = [client.wrap_bio(down, up, server_hostname=host), server.wrap_bio(up, down, server_side=True)]
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0].getpeercert()


def test_the_certificate_holds_for_its_host_alone(tmp_path):
    write_tls_files(tmp_path, "127.0.0.1")
    assert shake_hands(tmp_path, "127.0.0.1")["subjectAltName"] == (("IP Address", "127.0.0.1"),)
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(tmp_path, "127.0.0.2")
    assert [path.name for path in tmp_path.iterdir() if b"PRIVATE" in path.read_bytes()] == ["server.key"]
