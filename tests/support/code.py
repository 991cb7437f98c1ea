"""Short ways to write the functions and triggers that a test's schema needs."""


def function(signature, body, returns="void", options=""):
    return f"create function {signature} returns {returns} language plpgsql {options} as $$ begin {body}; end $$;"


def trigger(when, table, body, name="f", kind="trigger"):
    deferral = "initially deferred" if kind == "constraint trigger" else ""
    attach = f"create {kind} {name} {when} on {table} {deferral} for each row execute function {name}();"
    return function(f"{name}()", body, "trigger") + attach
