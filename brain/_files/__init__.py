"""Opening the files and databases that runs, conversations and indexes are kept in."""
