"""The built-in annotation formats. Importing a module registers its format."""
