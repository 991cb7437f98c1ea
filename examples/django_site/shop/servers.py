"""gunicorn shop.servers:wsgi, or uvicorn shop.servers:asgi"""

import os

from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
wsgi, asgi = get_wsgi_application(), get_asgi_application()
