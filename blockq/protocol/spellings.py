from blockq.protocol.chat import Json as Json
from blockq.protocol.request import KNOWN_NAMES as KNOWN_NAMES
from blockq.protocol.request import OPENAI_FIELDS as OPENAI_FIELDS
from blockq.protocol.request import respelled as respelled
