"""Programs on this machine: child processes, the embedded Redis, and launchd or systemd services."""
