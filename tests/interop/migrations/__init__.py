"""Random source tables that are written to and migrated, while their connector and the daemon are killed."""
