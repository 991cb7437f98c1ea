"""Commits batches of writes. The folders follow a batch on its way:

    decode      a message's bytes become runs of rows
    catalog     what the database says of each table, and of the code that a write to it runs
    statement   a shape and a table give a statement: its rules, its effects, and how it may run
    order       which writes must follow which, and the plan that regroups the rest
    aside       which writes wait for a locked row, and which pass them
    forms       the SQL and the values that are sent
    commit      the transactions, and what happens when a write fails
    ledger      the service's own tables, which make each write apply once
    retry       whether a failed write can be applied now, and undo nothing that came later

`schema` installs the ledger, and the functions in `postgres_queue`. Other packages go through `api`.
"""
