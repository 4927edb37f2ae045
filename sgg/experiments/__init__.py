"""`sgg table`: from an experiment file to runs, and tables of scores with intervals."""
