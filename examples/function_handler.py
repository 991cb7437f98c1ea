"""A short-lived function, as on AWS Lambda, that the platform may freeze, end or run twice."""

from pgsluice import Producer

db = Producer(timeout=3)  # Warm invocations share its connection. Keep the timeout below the function's own.


def handler(event: dict, context: object) -> None:
    # When the call returns the write is in the queue, so there is nothing to flush or close.
    # If it raises, the platform delivers the event again, and the key keeps it from counting twice.
    db.increment(
        "usage",
        {"bytes": event["bytes"]},
        where={"account": event["account"]},
        create=True,
        idempotency_key=event["id"],
    )
