"""The service's own tables, and what a batch records in them beside its rows."""
