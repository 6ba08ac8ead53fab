"""Workers: as the coordinator sees one, and as it sees its own registration and assignments."""
