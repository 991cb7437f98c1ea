from django.db import transaction
from django.db.models import F
from django.http import HttpResponse
from django.urls import path

from pgsluice.django import queued
from shop.models import Order, Product
from shop.tasks import count_sale


def show(request, product_id):
    queued(Product.objects.filter(pk=product_id), background=True).update(views=F("views") + 1)
    return HttpResponse("A fine product")


def buy(request, product_id):
    order = Order.objects.create(product_id=product_id)
    if "declined" in request.GET:
        transaction.set_rollback(True)
        return HttpResponse("Declined")
    transaction.on_commit(lambda: count_sale.delay(product_id))
    return HttpResponse(f"Order {order.pk}")


urlpatterns = [path("products/<int:product_id>", show), path("products/<int:product_id>/buy", buy)]
