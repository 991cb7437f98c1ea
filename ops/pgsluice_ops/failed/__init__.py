"""Finding, showing and rehearsing failed writes."""
