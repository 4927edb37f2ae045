"""The training loop, its optimizer and schedules, logging, saving and resuming."""
