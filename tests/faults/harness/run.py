"""One run: warm up, strike round after round, drain, and judge."""

import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

from faults.harness import workload
from faults.harness.checker import Verdict, check
from faults.harness.client import ASK_SECONDS
from faults.harness.row_locks import holding_rows
from support import eventually


@dataclass
class Report:
    seconds: float
    faults: Counter
    calls: Counter
    writes: Counter
    receipts: Counter
    reports: Counter
    seen_aside: int
    verdict: Verdict

    def __str__(self):
        violations = self.verdict.violations
        return "\n".join(
            [
                f"seconds: {self.seconds:.0f}",
                *_tally("faults", self.faults),
                *_tally("calls", self.calls),
                *_tally("writes", self.writes),
                *_tally("receipts", self.receipts),
                f"writes that were seen aside: {self.seen_aside:,}",
                f"accepted writes that a server was made to lose: {self.verdict.excused}",
                *_tally("losses reported", self.reports),
                *_tally("violations", self.verdict.broken_rules),
                *(f"    {rule}: {subject}" for rule, subject in violations[:20]),
                f"verdict: {'FAILED' if violations else 'nothing lost, duplicated or reordered'}",
            ]
        )


def run(world, rounds, announce=print):
    started, faults = time.monotonic(), Counter()
    eventually(lambda: all(client.has_tried_everything() for client in world.steady_clients), "producers start")
    world.settle()
    world.end_round()
    with holding_rows(world.connect, world.random.random(), 2 if world.patient else 0.4) as seen_aside:
        for mix in rounds:
            names = [fault.__name__ for fault in mix]
            announce(f"{time.monotonic() - started:6.1f} s  {' + '.join(names)}")
            _strike(world, mix)
            faults.update(names)
    _finish(world)
    seconds, sends = time.monotonic() - started, world.sends
    writes = Counter()
    for send in sends:
        writes[send.outcome] += len(send.numbers)
    found = workload.read_back(world.sql)
    verdict = check(sends, found, losses=world.losses, reports=world.reports, garbage=world.garbage)
    calls = sum((client.endings for client in world.clients), Counter())
    reports = Counter(report.description for report in world.reports)
    receipts = Counter(send.answer for send in sends)
    return Report(seconds, faults, calls, writes, receipts, reports, len(seen_aside), verdict)


def _strike(world, mix):
    print("=== faults:", *(fault.__name__ for fault in mix), file=world.log, flush=True)
    with ExitStack() as faults:
        for fault in mix:
            faults.enter_context(fault(world))
        world.linger()
    world.settle()
    world.end_round()
    for service in world.services:
        assert service.process.poll() is None, f"a service exited with {service.process.returncode}"


def _finish(world):
    for client in world.steady_clients:
        client.stop_sending()
    world.settle()
    for service in world.services:
        service.process.terminate()
        service.process.wait(30)
    direct = {"PGSLUICE_QUEUE_URL": world.redis.url} if world.redis else {}
    world.stack.env.update(direct)
    world.stack.drain()
    world.end_round()
    # Time to ask once more after each receipt that is still silent.
    time.sleep(ASK_SECONDS * max(len(client.awaited) for client in world.clients))
    for client in world.clients:
        client.raise_if_broken()


def _tally(title, counts):
    return [f"{title}: {counts.total():,}", *(f"  {n:>9,}  {name}" for name, n in sorted(counts.items()))]
