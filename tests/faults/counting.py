"""A keyless table of numbers, which shows any loss or duplicate."""

LOG = "create table log (n int)"


def enqueue(producer, numbers):
    with producer.buffered() as buffer:
        for n in numbers:
            buffer.insert("log", {"n": n})


def logged(stack):
    return [n for (n,) in stack.sql("select n from log order by n")]


def assert_each_once(stack, numbers):
    assert logged(stack) == list(numbers)
    assert stack.value("select count(*) from pgsluice.failed") == 0
