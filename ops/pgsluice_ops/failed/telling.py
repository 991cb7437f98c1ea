"""How a retry is told: what it may undo, and what became of its writes. No I/O."""

from collections.abc import Iterator

from pgsluice_ops.failed.listing import shortened
from pgsluice_ops.text import counted, listed
from pgsluice_writer.api.retrying import Account, Fate, Overwrites

MAX_GROUNDS = 10

NO_TRACE = (
    "Only writes that went through pgsluice follow a row that is brought back. "
    "If a statement of your own has looked for it since, or deleted it, that has left no trace"
)
UNCHECKED_CALL = "A call cannot be checked, so a late one can undo newer data"
_DONE: dict[Fate, str] = {
    "applied": "applied",
    "kept back": "kept back",
    "failed": "failed again",
    "repeat": "dropped for a used idempotency key",
}
_FORESEEN: dict[Fate, str] = {
    "applied": "would be applied",
    "kept back": "would be kept back",
    "failed": "would fail again",
    "repeat": "would be dropped for a used idempotency key",
    "unchecked": "cannot be checked, being calls or depending on earlier ones",
}


def overwriting(overwrites: Overwrites, in_doubt: int) -> str:
    tables = listed([f"{counted(count, 'row')} of {table}" for table, count in overwrites.by_table.most_common()])
    parts = [f"--overwrite will overwrite later changes to {tables or 'no row that it can find'}"]
    if overwrites.uncounted:
        parts.append(f"the rows of {counted(overwrites.uncounted, 'more write')} cannot be counted")
    if in_doubt:
        parts.append(f"{counted(in_doubt, 'write')} may bring back rows that later writes changed or deleted")
    return f"{'; '.join(parts)}. `pgsluice failed overwritten` will show what the rows held"


def progress(account: Account) -> str:
    words = _FORESEEN if account.is_rehearsal else _DONE
    shown = [fate for fate in words if account.fates[fate] or fate in ("applied", "kept back", "failed")]
    counts = ", ".join(f"{account.fates[fate]:,} {words[fate]}" for fate in shown)
    return f"{account.fates.total():,} of {counted(account.total, 'write')}: {counts}"


def account_lines(account: Account) -> Iterator[str]:
    words = _FORESEEN if account.is_rehearsal else _DONE
    yield f"{progress(account)}."
    if account.followers:
        verb = "would follow" if account.is_rehearsal else "followed"
        yield f"{counted(len(account.followers), 'later write')} {verb}, on just the rows that were brought back."
    if account.failed_followers:
        yield f"{counted(account.failed_followers, 'later write')} failed on those rows: see `pgsluice failed list`."
    for ground, count in account.grounds.most_common(MAX_GROUNDS):
        failed_id, message = account.examples[ground]
        example = f"such as id {failed_id}: {shortened(message)}"
        yield f"  {ground.destination}: {count:,} {words[ground.fate]} ({ground.sqlstate}), {example}"
    if len(account.grounds) > MAX_GROUNDS:
        yield f"  and {counted(len(account.grounds) - MAX_GROUNDS, 'more reason')}"


def advice(account: Account) -> str:
    message = f"{counted(account.stayed, 'write')} still failed: `pgsluice failed show ID` says why"
    if account.kept_counters:
        return f"{message}; --counters applies the {account.kept_counters:,} that only add or take an extreme"
    return f"{message}; --overwrite applies those that were kept back" if account.fates["kept back"] else message
