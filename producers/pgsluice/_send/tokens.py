"""A receipt as a string that is safe in a URL. It names writes, and holds none of their values. No I/O.

A token is often handed to a client, who could change its number and so ask for another client's returned values. So
it is signed. The key is a secret of the process that sent the writes, and every send leaves it in the queue. Any other
process that asks the queue about those writes is told the key with the answer, and checks the signature by it.
"""

import base64
import hmac
from typing import Annotated, NamedTuple

import msgspec

from pgsluice.errors import InvalidSetting
from pgsluice.wire.names import PRODUCER_PATTERN
from pgsluice.wire.sends import SIGNING_KEY, Progress, Span

SIGNATURE_BYTES = 12

# A token may come from a client, and its spans share a question with other callers' spans, so each part is checked.
_Number = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 2)]
_Producer = Annotated[str, msgspec.Meta(pattern=rf"\A{PRODUCER_PATTERN}\Z")]
_Channel = Annotated[str, msgspec.Meta(pattern=r"\A(row|bulk|call):[!-~]+\Z")]
_decode = msgspec.msgpack.Decoder(
    list[tuple[_Producer, _Channel, _Number, _Number, _Number, _Number | None, _Number, bool]]
).decode


class Token(NamedTuple):
    signature: bytes
    packed_spans: bytes

    @classmethod
    def of(cls, spans: list[Span]) -> "Token":
        packed = msgspec.msgpack.encode([span._replace(accepted_at=int(span.accepted_at)) for span in spans])
        return cls(_signature(SIGNING_KEY, packed), packed)

    @classmethod
    def parse(cls, text: str) -> "Token":
        try:
            data = base64.urlsafe_b64decode(text + "==")
            token = cls(data[:SIGNATURE_BYTES], data[SIGNATURE_BYTES:])
            if all(span.floor <= span.first <= span.last and span.first for span in token.spans):
                return token
        except (msgspec.MsgspecError, ValueError, TypeError):
            pass
        raise _not_a_token()

    @property
    def text(self) -> str:
        return base64.urlsafe_b64encode(self.signature + self.packed_spans).decode().rstrip("=")

    @property
    def spans(self) -> list[Span]:
        return list(map(Span._make, _decode(self.packed_spans)))

    def vetted(self, answer: Progress) -> Progress:
        """As much of the queue's answer about one of its spans as the token's holder may know."""
        if not answer.signing_key:
            return Progress(sent=0, pending=False, forgotten=0, result=None)  # The queue does not know the sender.
        if not hmac.compare_digest(self.signature, _signature(answer.signing_key, self.packed_spans)):
            raise _not_a_token()
        return answer


def _signature(key: str, packed_spans: bytes) -> bytes:
    return hmac.digest(key.encode(), packed_spans, "sha256")[:SIGNATURE_BYTES]


def _not_a_token() -> InvalidSetting:
    return InvalidSetting("that is not a receipt's token: pass the whole of `receipt.token`, unchanged")
