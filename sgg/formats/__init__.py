"""Reading and writing files of annotations and predictions."""
