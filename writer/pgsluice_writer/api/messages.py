"""Opens messages, and keeps track of the writes that are aside. No I/O."""

from pgsluice_writer.aside.footprints import Footprints
from pgsluice_writer.aside.writes import Aside, Entry
from pgsluice_writer.decode.body import CALL_WORK, ContentReader, is_producer, open_body, options_of
