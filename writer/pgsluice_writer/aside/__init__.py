"""Sets a write aside when its row is locked, so that the others can go on. No I/O.

What has been applied is a prefix of every stream, and marks, trimming and recovery rest on that. So a write that meets
a lock moves to the table `aside`, in the commit that moves its mark. From then on its stream treats it as done, and
only its receipt still waits. A later write that must follow one which is aside goes aside too, and the others pass.

Say that the application has locked user 1, and these arrive:

    1. update users id=1      meets the lock, and goes aside
    2. update users id=2      passes
    3. update users id=1      must follow 1, and goes aside
    4. insert events usr=2    passes
    5. delete users team=7    may touch any row, and goes aside. All later writes to users then do

The leader sends the writes that are aside through the same runner again, in order, until each has been applied.

tokens        which rows one write touches, creates and refers to
meetings      when one write must follow another
footprints    the same for a transaction, and for many writes at once
wanted        the rows that writes will want to lock
drawn         the ids and times that a write keeps while it is aside
writes        the writes that are aside
sorting       which of a batch's writes run, and which wait
"""
