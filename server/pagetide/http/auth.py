"""API key authentication, and the identity of an authenticated client."""

import hashlib
import hmac
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from pagetide.http.errors import ApiError

OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})
MAX_CACHE_SALT_LENGTH = 1024


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str  # Public: it is a metric label.
    # The same in every process that has the tenant's API key. Empty if authentication is off.
    cache_secret: bytes = field(default=b"", repr=False)

    def scope_cache_salt(self, cache_salt: str) -> str:
        """Return the salt that the engine uses for a client's `cache_salt`.

        It cannot be computed without the API key, so no other client can send it, by any route.
        """
        if not self.cache_secret:
            return cache_salt
        return hmac.digest(self.cache_secret, cache_salt.encode(), "sha256")[:16].hex()


ANONYMOUS = Tenant("anonymous")


class Authenticator:
    """Each API key is a tenant, named by its position: even a hash would let a weak key be brute-forced."""

    def __init__(self, keys: Sequence[str]) -> None:
        digests = [_hash_key(os.fsencode(key)) for key in keys]
        self._tenants = [
            (digest, Tenant(f"key-{position}", hmac.digest(digest, b"cache", "sha256")))
            for position, digest in enumerate(digests, 1)
        ]

    def authenticate(self, path: str, authorization: bytes) -> Tenant:
        """Raise a 401 `ApiError` if `path` needs a key and the `authorization` header has no valid one."""
        if not self._tenants or path in OPEN_PATHS:
            return ANONYMOUS
        scheme, _, key = authorization.partition(b" ")
        key_digest = _hash_key(key)
        matches = [tenant for digest, tenant in self._tenants if hmac.compare_digest(key_digest, digest)]
        if scheme.lower() == b"bearer" and matches:
            return matches[0]
        raise ApiError(401, "The API key is missing or wrong. Send it as Authorization: Bearer KEY.")


def _hash_key(key: bytes) -> bytes:
    """Digests have a fixed length, so the time to compare them does not reveal a key's length."""
    return hashlib.sha256(key.strip()).digest()
