"""With "pgsluice.django" in INSTALLED_APPS, a wrong setting is reported at start-up, whatever has been imported."""

from django.apps import AppConfig


class PgsluiceConfig(AppConfig):  # type: ignore[misc]
    name, label = "pgsluice.django", "pgsluice"
