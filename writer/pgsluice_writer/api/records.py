"""Looks tables up, and reads and writes the service's own records."""

from pgsluice_writer.array_text import array_literal
from pgsluice_writer.catalog.load import find_changed, load_destinations, load_for_tool
from pgsluice_writer.ledger.failures import Describer
from pgsluice_writer.ledger.records import Ledger, channel_id
from pgsluice_writer.resources import own_sql
