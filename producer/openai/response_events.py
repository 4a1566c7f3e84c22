"""The events of a streamed response."""

from blockq.producer.openai.calls import Json
from blockq.producer.openai.items import message_item, reasoning_item
from blockq.protocol.result import Piece, TokenLogprob


class ResponseEvents:
    """The same pieces give the same events and numbers, so a reader can go on where it left off.

    Thoughts and text are streamed. Calls are whole anyway, and come at the end.
    """

    def __init__(self, unfinished: Json) -> None:
        self._unfinished = unfinished
        self._count = 0
        self._places: dict[str, int] = {}  # of the items that have begun, by their ids
        self._thoughts: list[str] = []  # while their item is open
        self._ended: set[str] = set()
        self._tokens: list[TokenLogprob] = []  # since the last text

    def opening(self) -> list[Json]:
        """Nothing, once the stream has begun."""
        if self._count:
            return []
        first = "queued" if self._unfinished["background"] else "in_progress"
        return [
            self.event("response.created", response=self._unfinished | {"status": first}),
            self.event("response.in_progress", response=self._unfinished),
        ]

    def of_piece(self, piece: Piece) -> list[Json]:
        response_id, events = self._unfinished["id"], []
        if piece.reasoning and (self._thoughts or not self._places):
            self._thoughts.append(piece.reasoning)
            events += self._adding(reasoning_item(response_id, piece.reasoning))
        self._tokens += piece.logprobs or ()
        if piece.text:
            if self._thoughts:
                events += self._ending(reasoning_item(response_id, "".join(self._thoughts)))
                self._thoughts.clear()
            events += self._adding(message_item(response_id, piece.text, self._tokens, ""))
            self._tokens = []
        return events

    def closing(self, response: Json) -> list[Json]:
        events = []
        for item in response["output"]:
            if item["id"] not in self._places:
                events += self._adding(item)
            if item["id"] not in self._ended:
                events += self._ending(item)
        status = "failed" if response["status"] == "cancelled" else response["status"]
        return [*events, self.event(f"response.{status}", response=response)]

    def event(self, kind: str, /, **content: object) -> Json:
        self._count += 1
        return {**content, "type": kind, "sequence_number": self._count - 1}

    def _adding(self, item: Json) -> list[Json]:
        """`item` holds only what is new."""
        events = [] if item["id"] in self._places else self._beginning(item)
        kind, place = _kind(item), self._place(item)
        if item["type"] == "function_call":
            return [*events, self.event(f"{kind}.delta", **place, delta=item["arguments"])]
        (part,) = item["content"]
        return [*events, self.event(f"{kind}.delta", **place, **_scores(part), delta=part["text"])]

    def _beginning(self, item: Json) -> list[Json]:
        index = self._places[item["id"]] = len(self._places)
        nothing: Json = {"content": []} if "content" in item else {"arguments": ""}
        empty = item | nothing | {"status": "in_progress"}
        events = [self.event("response.output_item.added", output_index=index, item=empty)]
        for part in item.get("content", ()):
            blank = part | {"text": ""} | dict.fromkeys(_scores(part), ())
            events += [self.event("response.content_part.added", **self._place(item), part=blank)]
        return events

    def _ending(self, item: Json) -> list[Json]:
        self._ended.add(item["id"])
        kind, place, index = _kind(item), self._place(item), self._places[item["id"]]
        if item["type"] == "function_call":
            call = {"name": item["name"], "arguments": item["arguments"]}
            events = [self.event(f"{kind}.done", **place, **call)]
        else:
            (part,) = item["content"]
            events = [
                self.event(f"{kind}.done", **place, **_scores(part), text=part["text"]),
                self.event("response.content_part.done", **place, part=part),
            ]
        return [*events, self.event("response.output_item.done", output_index=index, item=item)]

    def _place(self, item: Json) -> Json:
        place = {"item_id": item["id"], "output_index": self._places[item["id"]]}
        return place | {"content_index": 0} if "content" in item else place


def _kind(item: Json) -> str:
    if item["type"] == "function_call":
        return "response.function_call_arguments"
    return f"response.{item['content'][0]['type']}"


def _scores(part: Json) -> Json:
    return {"logprobs": part["logprobs"]} if "logprobs" in part else {}
