"""Problems as tables: reading files, finding columns, ids and held-out splits. No torch."""
