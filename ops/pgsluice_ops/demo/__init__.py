"""`pgsluice demo`: a shop's writes, sent through the service, checked and timed."""
