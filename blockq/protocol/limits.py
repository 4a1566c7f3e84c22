"""Limits on what one request may hold. docs/requests.md lists them for users."""

REQUEST_BYTES = 16 << 20  # room for a prompt of a few million tokens
RESULT_BYTES = 64 << 20
METADATA_BYTES = 1 << 20
NESTING = 64  # deep enough for any real JSON schema, shallow enough for every decoder
CONTAINERS = 500_000  # lists and maps; decoded, each takes 60 times the bytes that it came in
NAME_BYTES = 256  # id, tenant and prefix, which become parts of Redis keys and fields
MAX_TOKENS = 10_000_000
VARIANTS = 128
LOGPROBS = 20
LABELS = 1024
TOOLS = 512
CHUNKS = 1000  # of a document that is reranked
IMAGES = 32
IMAGE_BYTES = 10 << 20  # of one image's file; in base64 it still fits a request
IMAGE_PIXELS = 50_000_000  # a phone's largest photo
IMAGE_ASPECT = 200  # the long side over the short one, to which some processors scale an image up
BIASES = 4096  # entries of `logit_bias`
STOPS = 64
STOP_LENGTH = 1024
SECONDS = 10 * 365 * 86_400  # ttl and timeout
