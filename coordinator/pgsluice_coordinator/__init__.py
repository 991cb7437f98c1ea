"""Runs the service. `service` is one process, and the folders are its parts:

    election    which process leads
    queues      the service's side of each queue, behind one contract
    schedule    what to read, what to cut into a batch, and how many workers to have; it has no I/O and no clock
    leader      the loop that feeds the scheduler and carries out its decisions

The operator's commands may import the modules at this level, `election.lease`, `queues` and the types in
`schedule.backlog`.
"""
