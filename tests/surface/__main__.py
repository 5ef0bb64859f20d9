from tests.surface import current, record, recorded

record(current() | recorded())
