"""One turn: the model sees the files, thinks, and answers with SEARCH/REPLACE blocks."""
