"""The `pgsluice` command, and what operators see."""
