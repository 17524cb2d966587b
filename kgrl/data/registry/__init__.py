"""Public data sets by name: their catalog, download and conversion."""
