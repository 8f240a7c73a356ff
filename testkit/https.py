"""HTTPS with a private authority in front of a plain server, which then stands in for a hosted provider."""

import asyncio
import datetime
import ssl
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from extproc.domain.address import split_address
from testkit.deployed import copy
from testkit.pods import in_background

PEM = serialization.Encoding.PEM


class HttpsFront:
    """Passes TLS connections on to `target`, such as a Pod's address. Its certificate is for `name`."""

    def __init__(self, target, name="localhost", host="127.0.0.1"):
        self._target = split_address(target)
        self._temporary = tempfile.TemporaryDirectory(prefix="extproc-test-")
        self.ca_file = Path(self._temporary.name) / "ca.crt"
        self.server_names = []  # the SNI of each handshake
        tls = _issue(name, self.ca_file)
        tls.sni_callback = lambda _socket, server_name, _context: self.server_names.append(server_name)
        self._server = in_background(asyncio.start_server(self._serve, host, 0, ssl=tls))
        self.port = self._server.sockets[0].getsockname()[1]

    def provider(self, name="hosted", path="/v1", apis=("chat",), **settings):
        """Its entry under `providers`."""
        url = f"https://localhost:{self.port}{path}"
        return {"name": name, "url": url, "apis": list(apis), "caFile": str(self.ca_file), **settings}

    def close(self):
        self._server.get_loop().call_soon_threadsafe(self._server.close)
        self._temporary.cleanup()

    async def _serve(self, reader, writer):
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(*self._target)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
        writer.close()


def _issue(name, ca_file):
    """Makes an authority, writes its certificate, and gives a server's context with one that it signed."""
    authority_key = ec.generate_private_key(ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())

    def sign(subject, public_key, extension):
        now = datetime.datetime.now(datetime.UTC)
        day = datetime.timedelta(days=1)
        names = [x509.Name.from_rfc4514_string(f"CN={each}") for each in ("test authority", subject)]
        builder = x509.CertificateBuilder(
            *names, public_key, x509.random_serial_number(), now - day, now + day
        )
        return builder.add_extension(extension, critical=True).sign(authority_key, hashes.SHA256())

    authority = sign("test authority", authority_key.public_key(), x509.BasicConstraints(True, None))
    ca_file.write_bytes(authority.public_bytes(PEM))
    certificate = sign("server", key.public_key(), x509.SubjectAlternativeName([x509.DNSName(name)]))
    private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    pair = ca_file.with_name("server.pem")
    pair.write_bytes(private + certificate.public_bytes(PEM))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pair)
    return context
