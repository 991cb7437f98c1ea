from django.db import models
from django.db.models.signals import post_save
from django.dispatch import receiver

from pgsluice.django import queued


class Product(models.Model):
    views = models.PositiveIntegerField(default=0)
    sold = models.PositiveIntegerField(default=0)


class Order(models.Model):
    product = models.ForeignKey(Product, models.CASCADE)


class Event(models.Model):
    order = models.ForeignKey(Order, models.CASCADE)
    kind = models.TextField()
    details = models.JSONField(default=dict)


@receiver(post_save, sender=Order)
def record_order(instance, **_):
    """It is sent when the request commits, so its order is there by then."""
    queued(Event.objects).create(order=instance, kind="placed", details={"product": instance.product_id})
