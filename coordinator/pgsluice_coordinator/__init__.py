"""Runs the service. `service` is one process, and the folders are its parts:

    election    which process leads
    queues      the service's side of each queue, behind one contract
    schedule    what to read, what to cut into a batch, and how many workers to have; it has no I/O and no clock
    aside       which of the writes that met a locked row to try next
    leader      the loop that feeds the scheduler and carries out its decisions

The operator's commands may import the modules at this level, `aside.stored`, `queues` and the types
in `schedule.backlog`.
"""
