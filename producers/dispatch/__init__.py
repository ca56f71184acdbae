"""Who gets which prompt, and what becomes of each record. Pure decisions: no I/O, no locks and no clock."""
