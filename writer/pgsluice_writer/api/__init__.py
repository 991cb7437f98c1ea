"""All that other packages may use of the writer, apart from `batch`, `connection`, `errors` and `schema`."""
