"""A receipt as a string that is safe in a URL. It names writes, and holds none of their values. No I/O."""

import base64
from typing import Annotated

import msgspec

from pgsluice.errors import InvalidSetting
from pgsluice.wire.sends import Span

# A token may come from a client, and its spans share a question with other callers' spans, so each part is checked.
_Number = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 2)]
_Producer = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")]
_Channel = Annotated[str, msgspec.Meta(pattern=r"\A(row|bulk|call):[!-~]+\Z")]
_decode = msgspec.msgpack.Decoder(
    list[tuple[_Producer, _Channel, _Number, _Number, _Number, _Number | None, _Number, bool]]
).decode


def token_of(spans: list[Span]) -> str:
    packed = msgspec.msgpack.encode([span._replace(accepted_at=int(span.accepted_at)) for span in spans])
    return base64.urlsafe_b64encode(packed).decode().rstrip("=")


def spans_of(token: str) -> list[Span]:
    try:
        spans = list(map(Span._make, _decode(base64.urlsafe_b64decode(token + "=="))))
        if all(span.floor <= span.first <= span.last and span.first for span in spans):
            return spans
    except (msgspec.MsgspecError, ValueError, TypeError):
        pass
    raise InvalidSetting("that is not a receipt's token: pass the whole of `receipt.token`, unchanged")
