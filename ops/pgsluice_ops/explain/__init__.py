"""What `pgsluice explain` and `pgsluice advise` say: how writes run, and why."""
