"""Reading images, text and tensor files; downloads; hashing; atomic writes."""
