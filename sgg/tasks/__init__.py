"""The tasks that the engine trains, one package each."""
