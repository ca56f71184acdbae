"""Reading users' text files, and writing files that survive a crash."""
