from blockq.protocol.values import json_line as json_line
