"""The signature that Fission's router demands of its own components."""

import hashlib
import hmac

_INFO = b"fission-internal-v1:router-internal"


def signing_key(secret: str) -> bytes:
    """HKDF-SHA256 with no salt. The 32 bytes wanted are its first block."""
    extracted = hmac.digest(bytes(32), secret.encode(), "sha256")
    return hmac.digest(extracted, _INFO + b"\x01", "sha256")


def signature_headers(key: bytes, uri: str, body: bytes, now: int) -> dict[str, str]:
    message = "\n".join(("POST", uri, hashlib.sha256(body).hexdigest(), str(now - now % 60)))
    return {
        "X-Fission-Auth-Signature": hmac.digest(key, message.encode(), "sha256").hex(),
        "X-Fission-Auth-Timestamp": str(now),
    }
