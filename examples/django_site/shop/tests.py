"""python manage.py test. A test database is written directly, so these need no queue and no service."""

from django.test import TestCase

from shop.models import Event, Product


class ShopTests(TestCase):
    def test_a_view_is_counted(self):
        product = Product.objects.create()
        self.client.get(f"/products/{product.pk}")
        self.assertEqual(Product.objects.get().views, 1)

    def test_an_order_is_recorded(self):
        self.client.post(f"/products/{Product.objects.create().pk}/buy")
        self.assertEqual(Event.objects.get().kind, "placed")
