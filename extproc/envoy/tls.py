"""TLS for the gRPC port, from mounted files that may rotate or from a self-signed certificate."""

import datetime
from pathlib import Path

import structlog
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from extproc.config.tuning import Tls

KeyAndChain = tuple[bytes, bytes]

log = structlog.get_logger()


class Certificate:
    """The pair that the settings name. Raises OSError if that cannot be used at first."""

    def __init__(self, tls: Tls) -> None:
        self._files = (Path(tls.key_file), Path(tls.cert_file)) if tls.key_file and tls.cert_file else None
        self.pair = _read_pair(*self._files) if self._files else self_signed()

    def reload(self) -> bool:
        """Says whether `pair` has changed."""
        try:
            pair = _read_pair(*self._files) if self._files else self.pair
        except OSError as error:
            log.warning("the old certificate stays in use", error=str(error))
            return False
        has_changed = pair != self.pair
        self.pair = pair
        return has_changed


def self_signed(name: str = "llm-extproc") -> KeyAndChain:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, certificate.public_bytes(pem)


def _read_pair(key_file: Path, cert_file: Path) -> KeyAndChain:
    """Checked, because in the middle of a rotation the two files may not belong together."""
    key, chain = key_file.read_bytes(), cert_file.read_bytes()
    try:
        public = serialization.load_pem_private_key(key, None).public_key()
        matches = public == x509.load_pem_x509_certificates(chain)[0].public_key()
    except (ValueError, TypeError):
        raise OSError(
            f"{cert_file} and {key_file} are not a PEM certificate and an unencrypted key"
        ) from None
    if not matches:
        raise OSError(f"{key_file} is not the key of {cert_file}")
    return key, chain
