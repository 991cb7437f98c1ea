"""Writes Django's instances through a running service. It is a program, since Django is set up once in a process."""

import os
from decimal import Decimal

import django
import pytest
from django.conf import settings
from django.db import connection, models
from psycopg.conninfo import conninfo_to_dict

from pgsluice import Add, InvalidWrite, Producer

options = conninfo_to_dict(os.environ["PGSLUICE_DATABASE_URL"])
database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
settings.configure(DATABASES={"default": database}, USE_TZ=True)
django.setup()


class Shop(models.Model):
    class Meta:
        app_label = "shop"


class Order(models.Model):
    shop = models.ForeignKey(Shop, models.CASCADE, null=True)
    amount = models.DecimalField(db_column="total", max_digits=6, decimal_places=2)
    status = models.TextField(default="new")
    note = models.TextField()
    doc = models.JSONField(default=dict)
    rank = models.IntegerField(db_default=7)
    made = models.DateTimeField(auto_now_add=True)
    changed = models.DateTimeField(auto_now=True)

    class Meta:
        app_label = "shop"


class Rush(Order):
    class Meta:
        app_label = "shop"


with connection.schema_editor() as editor:
    editor.create_model(Shop)
    editor.create_model(Order)
db, shop, fields = Producer(), Shop.objects.create(), ["shop", "amount", "status", "note", "doc", "rank"]

Order(shop=shop, amount="1.5", doc="text").save()
db.insert(Order, Order(shop=shop, amount="1.5", doc="text"))
db.insert(Order, {"shop": shop, "amount": "1.5", "doc": "text"}).wait(30)
assert list(Order.objects.values_list(*fields)) == [(1, Decimal("1.50"), "new", "", "text", 7)] * 3

db.update(Order, {"status": "paid", "amount": Add(1)}, where={"pk": 2}).wait(30)
before = Order.objects.get(pk=2)
db.upsert(Order, Order(pk=2, amount=9, note="seen")).wait(30)
after = Order.objects.get(pk=2)
assert (before.amount, after.amount, after.status, after.note, after.doc) == (2.5, 9, "paid", "seen", "text")
assert after.made == before.made and after.changed > before.changed

after.status = "new"
db.update_many(Order, [after])
db.delete_many(Order, Order.objects.exclude(pk=2)).wait(30)
assert list(Order.objects.values_list("pk", "status")) == [(2, "new")]

for table, row, fix in [
    (Order, Order(amount=models.F("amount") + 1), "no SQL travels"),
    (Order, Order(amount="many"), "'total' cannot be stored"),
    (Order, Order(shop=Shop(), amount=1), "unsaved related object"),
    (Rush, Rush(amount=1), "several tables"),
]:
    with pytest.raises(InvalidWrite, match=fix):
        db.insert(table, row)
