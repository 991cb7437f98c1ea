"""Runs generated code and traffic on twins, from several producers, and shrinks a case on which they differ."""

import time
from contextlib import nullcontext
from itertools import groupby

from support.alone import Alone
from support.generated import apply, apply_unless_early_child
from support.generated_code import PRODUCERS, RESET_SESSION, Program, stretches
from support.ranks import assert_same_rows, rows_of, tables_of, with_cached_tickets

FLUSH_SECONDS = SHRINK_SECONDS = 30
_TAKE_FAILED = "delete from pgsluice.failed returning producer, sequence, sqlstate"


class CodeTwins:
    """The service, the producers and their connections last from case to case, which keeps a case cheap."""

    def __init__(self, twins):
        self.twins, self._program, self._tables = twins, None, {}
        self._producers = [twins.stack.producer() for _ in range(PRODUCERS)]
        self._ids = [self._id_of(producer) for producer in self._producers]
        self._sent = [1] * PRODUCERS
        """How many writes each producer has sent, which is the number of its last."""

    def check(self, program, sequence):
        """Returns how many writes failed."""
        self._start_empty(program)
        kept, expected = self._run_alone(sequence)
        for stretch in stretches(kept):
            self._send(stretch)
        batched, alone = self.twins.batched, self.twins.alone
        failed = {(self._ids.index(name), number): sqlstate for name, number, sqlstate in batched.execute(_TAKE_FAILED)}
        assert failed == expected, (
            f"the failures differ:\nbatched {failed.items() - expected.items()}\n"
            f"alone   {expected.items() - failed.items()}"
        )
        sides = rows_of(batched, self._tables), rows_of(alone, self._tables)
        if "tickets cache" in program.ddl:
            sides = map(with_cached_tickets, sides)
        assert_same_rows(*sides, self._tables)
        return len(failed)

    def forget_program(self):
        """The next case creates its program anew, and so the service has to read it again."""
        self._program = None

    def shrunk(self, program, sequence):
        """A smaller case that still differs, as text. One that depends on timing may not shrink far."""
        deadline, errors = time.monotonic() + SHRINK_SECONDS, []

        def differs(features, writes):
            try:
                if time.monotonic() < deadline:
                    self.check(Program(tuple(features)), writes)
            except AssertionError as error:
                errors.append(error)
                return True
            return False

        features = list(program.features)
        for _ in range(2):
            sequence = _smallest(sequence, lambda writes, features=features: differs(features, writes))
            features = _smallest(features, lambda fewer, writes=sequence: differs(fewer, writes))
        return "\n".join(map(str, [*features, *sequence, *errors[-1:]]))

    def _id_of(self, producer):
        producer.insert("no_such_table", {"id": 1})
        producer.flush(FLUSH_SECONDS, check=False)
        [(name, _, _)] = self.twins.batched.execute(_TAKE_FAILED)
        return name

    def _start_empty(self, program):
        if program != self._program:
            self.twins.create(program.ddl)
            self._program, self._tables = program, tables_of(self.twins.alone)
        deletes = "".join(f"delete from {table};" for table in self._tables)
        for connection in (self.twins.batched, self.twins.alone):
            # This fires no trigger.
            connection.execute(f"set local session_replication_role = replica; {deletes} {program.seed}")

    def _run_alone(self, sequence):
        """The writes to send, and the SQLSTATE of each that must fail, by its producer and its number there."""
        reference, kept, failures = Alone(self.twins.alone), [], {}
        may_leave_state = any(word in self._program.ddl for word in ("app.count", "temp", "advisory"))
        for sent in sequence:
            before = reference.count
            if apply_unless_early_child(reference, sent.write):
                kept.append(sent)
            if error := reference.failures.get(before + 1):
                failures[sent.producer, self._sent[sent.producer] + 1] = error.sqlstate
            self._sent[sent.producer] += reference.count - before
            if may_leave_state:
                self.twins.alone.execute(RESET_SESSION)
        return kept, failures

    def _send(self, stretch):
        recorder = self.twins.recorder
        rows = recorder.rows + sum(len(sent.write[1]) if sent.write[0] == "transaction" else 1 for sent in stretch)
        with self.twins.service_stopped():
            for (index, is_buffered), group in groupby(stretch, lambda sent: (sent.producer, sent.is_buffered)):
                producer = self._producers[index]
                with producer.buffered() if is_buffered else nullcontext(producer) as target:
                    apply(target, [sent.write for sent in group])
        recorder.wait_for_rows(rows, seconds=0.5)
        for index in {sent.producer for sent in stretch}:
            self._producers[index].flush(FLUSH_SECONDS, check=False)


def _smallest(items, differs):
    """Leaves out ever shorter slices, wherever the difference stays."""
    length = len(items)
    while length := length // 2:
        for start in reversed(range(0, len(items), length)):
            if differs(fewer := items[:start] + items[start + length :]):
                items = fewer
    return items
