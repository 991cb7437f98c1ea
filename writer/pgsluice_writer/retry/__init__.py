"""Applies failed writes again, without undoing what came after them. Start with `judging`.

corrections   what the operator has put right: names, values, and edits of the failed table
stored        a failed write or a follower, as a retry holds it
reading       reads those from the service's tables
matching      which followers a failed insert gets, and when it is in doubt
groups        which writes share a transaction
judging       the statements that apply one group, and refuse it if its rows have changed
looking       asks about the rows that writes would change, and changes nothing
applying      sends the groups, many in a round trip
account       what became of each write
"""
