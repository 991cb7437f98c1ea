"""celery --app shop.tasks worker"""

import os

from celery import Celery
from django.apps import apps
from django.db.models import F

from pgsluice.django import queued

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
app = Celery("shop", broker=os.environ.get("BROKER_URL", "memory://"))


@app.task
def count_sale(product_id):
    products = apps.get_model("shop", "Product").objects
    queued(products.filter(pk=product_id), background=True).update(sold=F("sold") + 1)
