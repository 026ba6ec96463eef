"""Work that a Runner does for no caller: its workers, and trying its code on waiting runs."""
