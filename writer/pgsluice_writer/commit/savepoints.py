"""For writes that run inside somebody else's transaction, as in tests and rehearsals."""

from pgsluice_writer.commit.transaction import IMMEDIATE
from pgsluice_writer.forms.command import Command

SAVE, RELEASE, UNDO = (Command(verb + b" attempt") for verb in (b"savepoint", b"release", b"rollback to"))
# This checks deferred constraints as a commit would, and leaves them deferred for the rest of the transaction.
AS_IF_COMMITTED = [SAVE, IMMEDIATE, UNDO, RELEASE]
