"""Everything that talks to the driver: memory, staging, modules, launches and graphs."""
