"""Gets the writes that are aside applied. `pgsluice_writer.aside` says how they get there.

choosing    which of them to try next. No I/O
stored      reads them from the database
"""
