"""The functions of the queue inside the database. `schema` installs them, with the ledger's.

producing.sql   what producers call to append
placing.sql     how the leader gives messages their positions
receipts.sql    what receipts ask
"""
