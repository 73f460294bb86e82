"""LogReading what memory testers write: tables, console logs and dumps."""
