"""Random Django models, and random calls on them."""

import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial

from django.conf import settings
from django.contrib.postgres.fields import ArrayField, IntegerRangeField
from django.db import models
from django.db.models import Case, Count, Exists, F, OuterRef, Q, Subquery, Value, When, functions

from support.django_project import new_model

IDS = range(1, 9)
TEXTS = ["", "a", "B", "100%", "%s", "it's", "back\\slash", "é", "$1"]


class Size(models.TextChoices):
    SMALL = "s"


def _moment(random):
    moment = datetime(2030, 3, 31) + timedelta(minutes=random.randrange(3000))
    return moment.replace(tzinfo=UTC) if settings.USE_TZ else moment


def _among(*choices):
    return lambda random: random.choice(choices)


def _whole_expressions(name):
    counted = Subquery(
        name.model.objects.filter(id__lte=OuterRef("id")).values(one=Value("x")).annotate(n=Count("id")).values("n")
    )
    scaled = models.ExpressionWrapper(name * 1.1, models.FloatField())
    return [name + 1, name * 20_000, functions.Greatest(name - 3, 0), name / Decimal(2), scaled, name % 3, counted]


# Each has its field, its values, its expressions and its lookups.
KINDS = {
    "int": (models.IntegerField, _among(0, 1, -7, 40_000), _whole_expressions, ["gt", "exact"]),
    "small": (models.PositiveSmallIntegerField, _among(0, 2, 300), _whole_expressions, ["lte"]),
    "float": (
        models.FloatField,
        _among(0.1, -2.5, 1e300, 3.0, float("inf")),
        lambda name: [name + 0.1, name / 3, functions.Abs(name * -1e-7)],
        ["lt", "exact"],
    ),
    "decimal": (
        partial(models.DecimalField, max_digits=8, decimal_places=2),
        _among(Decimal("1.25"), Decimal(5), "2.5"),
        lambda name: [name + Decimal("0.005"), name / 3, functions.Round(name, 1)],
        ["gte"],
    ),
    "text": (
        models.TextField,
        _among(*TEXTS, Size.SMALL),
        lambda name: [functions.Upper(name), functions.Concat(name, Value("%'"), output_field=models.TextField())],
        ["contains", "istartswith", "exact", "iexact"],
    ),
    "char": (
        partial(models.CharField, max_length=5),
        _among(*TEXTS),
        lambda name: [functions.Left(name, 2), functions.Coalesce(name, Value("none"))],
        ["endswith"],
    ),
    "flag": (models.BooleanField, _among(True, False), lambda name: [~name], ["exact"]),
    "moment": (
        models.DateTimeField,
        _moment,
        lambda name: [name + timedelta(days=1), functions.TruncDay(name)],
        ["gt", "exact"],
    ),
    "day": (models.DateField, _among(date(2030, 1, 31), "2031-02-01"), lambda name: [name + timedelta(1)], ["lt"]),
    "span": (models.DurationField, _among(timedelta(1, 5), timedelta(0, -1)), lambda name: [name * 2], ["gt"]),
    "uuid": (models.UUIDField, _among(uuid.UUID(int=1), uuid.UUID(int=2).hex), lambda name: [name], ["exact"]),
    "doc": (
        models.JSONField,
        _among({"a": [1, None], "b": "é\\"}, [], "text", 1.5),
        lambda name: [functions.JSONObject(old=name, k=Value(1))],
        ["contains", "exact"],
    ),
    "address": (models.GenericIPAddressField, _among("10.0.0.1", "::1"), lambda name: [name], ["exact"]),
    "data": (models.BinaryField, _among(b"", b"\0'\\"), lambda name: [name], ["exact"]),
    "words": (
        partial(ArrayField, models.TextField(null=True)),
        _among([], TEXTS, ["a", None]),
        lambda name: [name],
        ["contains", "overlap"],
    ),
    "numbers": (partial(ArrayField, models.IntegerField()), _among([1, -2], []), lambda name: [name], ["contains"]),
    "range": (IntegerRangeField, _among((1, 5), (None, 3)), lambda name: [name], ["overlap"]),
}


class Generated:
    """One model. Each call is a function of a database's alias, and of what wraps its queryset."""

    def __init__(self, random):
        self.random, self.kinds = random, random.sample(sorted(KINDS), random.randint(2, 6))
        self.model = new_model("thing", **{kind: self._field(kind) for kind in self.kinds})

    def values(self, kinds=None):
        kinds = kinds or self.random.sample(self.kinds, self.random.randint(1, len(self.kinds)))
        return {kind: KINDS[kind][1](self.random) if self.random.random() < 0.9 else None for kind in kinds}

    def call(self):
        return self.random.choice(
            [self._create, self._update, self._update, self._delete, self._create_many, self._update_many]
        )()

    def _field(self, kind):
        make, value, *_ = KINDS[kind]
        options = {"null": self.random.random() < 0.85, "db_column": self.random.choice([None, f"Odd {kind}"])}
        if self.random.random() < 0.4:
            default = value(self.random)
            options["default"] = (lambda: default) if isinstance(default, list | dict) else default
        elif kind in ("int", "text") and self.random.random() < 0.4:
            options["db_default"] = 7 if kind == "int" else "x"
        return make(**options)

    def _expression(self, kind):
        name = F(kind)
        name.model = self.model
        expression = self.random.choice(KINDS[kind][2](name))
        if self.random.random() < 0.2:
            field = self.model._meta.get_field(kind)
            return Case(
                When(self._condition(), then=Value(self.values([kind])[kind], field)), default=name, output_field=field
            )
        return expression

    def _condition(self):
        random, kind = self.random, self.random.choice(self.kinds)
        on_value = Q(**{f"{kind}__{random.choice(KINDS[kind][3])}": KINDS[kind][1](random)})
        by_id = Q(pk=random.choice(IDS))
        neighbour = Exists(self.model.objects.filter(pk=OuterRef("pk") + 1))
        others = [on_value, by_id & on_value, ~on_value | Q(**{f"{kind}__isnull": True}), by_id & Q(neighbour)]
        return random.choice([by_id, by_id, by_id, Q(pk__in=random.sample(IDS, random.randint(0, 3))), *others])

    def _create(self):
        values = self.values() | {"id": self.random.choice(IDS)}
        return lambda objects, wrap: wrap(objects).create(**values)

    def _update(self):
        condition, values = self._condition(), self.values()
        values |= {kind: self._expression(kind) for kind in values if self.random.random() < 0.6}
        return lambda objects, wrap: wrap(objects.filter(condition)).update(**values)

    def _delete(self):
        condition = self._condition()
        return lambda objects, wrap: wrap(objects.filter(condition)).delete()

    def _create_many(self):
        rows = [self.values() | {"id": each} for each in self.random.choices(IDS, k=self.random.randint(0, 4))]
        upsert = {"update_conflicts": True, "unique_fields": ["pk"], "update_fields": self.kinds[:2]}
        options = self.random.choice([{}, {"ignore_conflicts": True}, upsert, upsert | {"batch_size": 2}])
        return lambda objects, wrap: wrap(objects).bulk_create([self.model(**row) for row in rows], **options)

    def _update_many(self):
        kinds = list(self.values())
        rows = [self.values(kinds) | {"id": each} for each in self.random.choices(IDS, k=3)]
        return lambda objects, wrap: wrap(objects).bulk_update([self.model(**row) for row in rows], kinds)
