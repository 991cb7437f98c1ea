"""A small shop, whose hot writes go through pgsluice. libpq's variables, such as PGHOST, say where its database is."""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line(sys.argv)
