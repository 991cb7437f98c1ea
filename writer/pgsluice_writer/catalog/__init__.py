"""What the database says of each table and function, and what follows from that. Start with `closure`.

`query` and `load` ask the server. `facts` is its answer as it stands, and the rest works on that with no I/O.
"""
