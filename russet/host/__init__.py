"""This machine: its child processes, the embedded Redis, launchd or systemd services, and `russet doctor`."""
