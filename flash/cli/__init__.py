"""Commands and terminal output. Heavy imports wait inside the commands, so help stays quick."""
