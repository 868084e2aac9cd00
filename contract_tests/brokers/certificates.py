"""A temporary certificate authority for TLS servers."""

from pathlib import Path

import trustme
from cryptography.hazmat.primitives import serialization

from .ports import HOST


class Certificates:
    """Writes PEM files to `directory`. The client certificate's common name is `client_name`."""

    def __init__(self, directory: Path, client_name: str = "mqkit") -> None:
        authority = trustme.CA()
        self.ca = directory / "ca.pem"
        authority.cert_pem.write_to_path(self.ca)
        server = authority.issue_cert(HOST, "localhost")
        client = authority.issue_cert(client_name, common_name=client_name)
        self.server_cert, self.server_key = _write_certificate(server, directory / "server")
        self.client_cert, self.client_key = _write_certificate(client, directory / "client")


def _write_certificate(leaf: trustme.LeafCert, stem: Path) -> tuple[Path, Path]:
    cert, key = stem.with_suffix(".pem"), stem.with_suffix(".key")
    leaf.cert_chain_pems[0].write_to_path(cert)
    # Java reads keys only as PKCS #8.
    key.write_bytes(
        serialization.load_pem_private_key(leaf.private_key_pem.bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
    )
    return cert, key
