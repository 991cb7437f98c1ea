import os

SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = "only an example", ["127.0.0.1"], "shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"], "ATOMIC_REQUESTS": True}
}
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["stderr"]},
}

INSTALLED_APPS = ["shop", "pgsluice.django"]
PGSLUICE = {"default": os.environ.get("PGSLUICE_QUEUE_URL")}  # With no URL, every write is direct.
