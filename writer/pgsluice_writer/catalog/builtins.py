"""The short lists of compiled functions that are known to be harmless. One that is IMMUTABLE needs no entry. No I/O."""

import re
from enum import Enum, auto

from pgsluice.wire.text_forms import FIRST_USER_OID
from pgsluice_writer.catalog.facts import Routine

# These give the time at which the transaction began.
CLOCK_FUNCTIONS = frozenset({"now", "transaction_timestamp", "age"})
CLOCK_KEYWORDS = frozenset({"current_timestamp", "localtimestamp", "current_time", "localtime"})
NEVER_REPEAT = frozenset({"nextval", "gen_random_uuid", "uuid_generate_v1", "uuid_generate_v4", "uuidv4", "uuidv7"})


class Behaviour(Enum):
    HARMLESS = auto()
    """It depends only on its arguments, on chance, and on settings that no batched write can change."""
    DRAWS = auto()
    """Its results rise, so the order of its calls shows."""
    CLOCK = auto()
    STATEMENT_CLOCK = auto()
    RUNNING_CLOCK = auto()
    """These give the time at which the transaction began, that at which the statement did, and the present time."""
    READS_SETTING = auto()
    SEES_TRANSACTION = auto()
    """It can tell one transaction from another, but reaches no table."""
    LEAVES_STATE = auto()
    """It reaches no table, but may change the session."""
    UNKNOWN = auto()


_HARMLESS = re.compile(
    r"""random\w*|gen_random_uuid|uuidv4|pg_sleep\w*
    | (date|time|timetz|timestamp|timestamptz|interval)(_\w+|tz)?|datetime\w*|extract|timezone|overlaps
    | make_(timestamptz|interval)|to_(char|date|number|timestamp)|generate_series|in_range
    | concat|concat_ws|format|quote_\w+|anytextcat|textanycat|length|convert\w*|array_to_string|array_(in|out)|text
    | array_(sample|shuffle)|pg_column_size|pg_input_is_valid|range_(in|out)|record_(in|out)|int[48]
    | to_jsonb?|(row|array)_to_json|jsonb?_\w+|numeric|money|cash_\w+|enum_\w+|xml(?!\w*schema)\w*
    | (json_|jsonb_)?to_tsvector|\w*to_tsquery|ts_(headline|match\w+)|get_current_ts_config
    | current_(user|schemas?|database)|session_user|getpgusername|pg_typeof|pg_trigger_depth|pg_has_role
    | suppress_redundant_updates_trigger|tsvector_update_trigger(_column)?""",
    re.VERBOSE,
)
_HARMLESS_IN_EXTENSIONS = re.compile(
    r"gen_random_(uuid|bytes)|gen_salt|uuid_generate_v[345]|unaccent|\w*similarity\w*_op"
)
_UUIDS_THAT_RISE = re.compile(r"uuid_generate_v(1|1mc|6|7)")
_BY_NAME = dict.fromkeys(CLOCK_FUNCTIONS, Behaviour.CLOCK) | {
    "statement_timestamp": Behaviour.STATEMENT_CLOCK,
    "clock_timestamp": Behaviour.RUNNING_CLOCK,
    "timeofday": Behaviour.RUNNING_CLOCK,
    "nextval": Behaviour.DRAWS,
    "uuidv7": Behaviour.DRAWS,
    "current_setting": Behaviour.READS_SETTING,
}
_SEES_TRANSACTION = re.compile(
    r"txid_\w+|pg_current_(xact_id\w*|snapshot|wal\w+)|pg_notify|pg_(try_)?advisory_xact\w+|current_query|currval|lastval"
)
_LEAVES_STATE = re.compile(r"set_config|setseed|pg_(try_)?advisory_\w+")
_ACTS = (Behaviour.SEES_TRANSACTION, Behaviour.LEAVES_STATE, Behaviour.UNKNOWN)


def kind_of(routine: Routine) -> Behaviour:
    """For a function that came with the server, or that an extension has in C."""
    name = routine.name
    if routine.oid >= FIRST_USER_OID:
        if name == "moddatetime":
            return Behaviour.CLOCK
        if _UUIDS_THAT_RISE.fullmatch(name):
            return Behaviour.DRAWS
        return Behaviour.HARMLESS if _HARMLESS_IN_EXTENSIONS.fullmatch(name) else Behaviour.UNKNOWN
    if name in _BY_NAME:
        return _BY_NAME[name]
    if _HARMLESS.fullmatch(name):
        return Behaviour.HARMLESS
    if _SEES_TRANSACTION.fullmatch(name):
        return Behaviour.SEES_TRANSACTION
    if _LEAVES_STATE.fullmatch(name):
        return Behaviour.LEAVES_STATE
    # A stable function changes nothing. Only the XML exports read a table.
    is_bounded = routine.volatility == "s" and "_to_xml" not in name
    return Behaviour.SEES_TRANSACTION if is_bounded else Behaviour.UNKNOWN


def only_computes(routine: Routine) -> bool:
    """For a function that came with the server. A producer's statement may call no other."""
    if routine.volatility == "i":
        return True
    return kind_of(routine) not in _ACTS and not routine.name.startswith("pg_sleep")
