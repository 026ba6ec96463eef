"""The data that every other layer passes around. No I/O happens here."""
