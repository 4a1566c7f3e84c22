"""What an API key forces on the requests that it sends."""

from blockq.producer.openai.calls import Json
from blockq.protocol import codec
from blockq.protocol.request import parse_request


def within_tenant(fields: Json, tenant: str | None) -> Json:
    """With a shared cache, `cached_tokens` would let one tenant guess another's prompts."""
    if tenant is None:
        return fields
    salt = f"tenant:{tenant}/"  # a key's tenant has no slash
    if "cache_salt" in fields:
        own = parse_request({"prompt": "-", "cache_salt": fields["cache_salt"]}).cache_salt
        salt += codec.digest(str(own).encode())
    return fields | {"tenant": tenant, "cache_salt": salt}
