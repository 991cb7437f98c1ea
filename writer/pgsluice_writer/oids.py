"""The built-in types that the writer treats specially. Their OIDs are the same in every PostgreSQL."""

from pgsluice.wire.values import JSONB_OID

BOOL, BYTEA = 16, 17
INT8, INT2, INT4 = 20, 21, 23
TEXT, BPCHAR, VARCHAR = 25, 1042, 1043
JSON, JSONB = 114, JSONB_OID
FLOAT4, FLOAT8, NUMERIC = 700, 701, 1700
DATE, TIME, TIMESTAMP, TIMESTAMPTZ, INTERVAL = 1082, 1083, 1114, 1184, 1186
MONEY, TIMETZ, UUID = 790, 1266, 2950
TEXT_ARRAY, ANY_ENUM = 1009, 3500

INTEGERS = {INT2: 1 << 15, INT4: 1 << 31, INT8: 1 << 63}
"""Each comes with the first value that it cannot hold."""
TEXTS = frozenset({TEXT, BPCHAR, VARCHAR})
POINTS_IN_TIME = frozenset({DATE, TIME, TIMETZ, TIMESTAMP, TIMESTAMPTZ})
JSONS = frozenset({JSON, JSONB})
