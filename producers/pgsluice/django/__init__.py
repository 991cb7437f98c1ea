"""Django's own calls, queued: `queued(Account.objects.filter(pk=7)).update(hits=F("hits") + 1)`."""

from pgsluice.django.calls import Queued, queued
from pgsluice.django.producers import flush, producer_for

__all__ = ["Queued", "flush", "producer_for", "queued"]
